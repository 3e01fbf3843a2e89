"""Collect the packaged suites in another project's pytest run, whatever its rules for names and imports."""

from __future__ import annotations

import importlib.util
import sys
import warnings
from types import ModuleType

import pytest

from inferdiff.plugin import fixtures
from inferdiff.resources import SUITES


class _Suite(pytest.Module):
    def _getobj(self) -> ModuleType:
        spec = importlib.util.spec_from_file_location(f"inferdiff.suites.{self.path.stem}", self.path)
        assert spec is not None
        assert spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        sys.modules[spec.name] = module
        spec.loader.exec_module(module)
        # In the module, they neither reach the project's tests nor give way to its fixtures of these names.
        vars(module).update({name: getattr(fixtures, name) for name in fixtures.__all__})
        return module

    def funcnamefilter(self, name: str) -> bool:
        return name.startswith("test_")

    def classnamefilter(self, name: str) -> bool:
        return False


def collect(session: pytest.Session) -> list[pytest.Item]:
    with warnings.catch_warnings(action="ignore"):
        suites = [
            _Suite.from_parent(session, path=path, nodeid=f"inferdiff/suites/{path.name}")
            for path in sorted(SUITES.glob("test_*.py"))
        ]
        return [item for suite in suites for item in session.genitems(suite)]
