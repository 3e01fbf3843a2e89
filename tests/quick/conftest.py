"""The quick tests run the real suites on tiny models, and need nothing but what scripts/setup installs."""

from only_python import bare_machine, only_python, pytest_runtest_makereport

__all__ = ["bare_machine", "only_python", "pytest_runtest_makereport"]
