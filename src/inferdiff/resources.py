"""Where the packaged suites and fixtures are: inside the package in a wheel, at the top of a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE if (_PACKAGE / "suites").is_dir() else _PACKAGE.parents[1]

SUITES = _ROOT / "suites"
FIXTURES = _ROOT / "fixtures"


def within_suites(argument: str, folder: Path) -> str | None:
    """What one of pytest's arguments names inside the suites. Empty for all of them."""
    name, separator, test = argument.partition("::")
    path = (folder / name).resolve()
    return "/".join(path.relative_to(SUITES).parts) + separator + test if path.is_relative_to(SUITES) else None
