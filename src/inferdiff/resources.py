"""Where the packaged suites and fixtures are: inside the package in a wheel, at the top of a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE if (_PACKAGE / "suites").is_dir() else _PACKAGE.parents[1]

SUITES = _ROOT / "suites"
FIXTURES = _ROOT / "fixtures"
