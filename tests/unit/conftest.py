"""A unit test needs neither torch nor transformers.

The fixture stops an import during a test. It cannot see one that a test file makes at its top, or that an integration
test has made in the same process. For those, tests/integration/test_unit_tests.py runs this folder in a process apart.
"""

import sys

import pytest

from only_python import bare_machine, only_python, pytest_runtest_makereport

__all__ = ["bare_machine", "only_python", "pytest_runtest_makereport"]


@pytest.fixture(autouse=True)
def _without_torch(monkeypatch):
    for name in ("torch", "transformers"):
        monkeypatch.setitem(sys.modules, name, None)
