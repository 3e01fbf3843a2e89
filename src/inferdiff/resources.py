"""Where the packaged suites and fixtures are: inside the package in a wheel, at the top of a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE if (_PACKAGE / "suites").is_dir() else _PACKAGE.parents[1]

SUITES = _ROOT / "suites"
FIXTURES = _ROOT / "fixtures"


def within_suites(argument: str, folder: Path) -> str | None:
    """The path inside the suites that one of pytest's arguments names: empty for all of them, ``None`` if outside."""
    name, separator, test = argument.partition("::")
    path = (folder / name).resolve()
    if not path.is_relative_to(SUITES):
        return None
    return "/".join(path.relative_to(SUITES).parts) + separator + test
