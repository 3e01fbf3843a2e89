"""Starts inferdiff in a pytest run that collects the suites, and gives the checks their fixtures."""

from __future__ import annotations

import pytest

from inferdiff.plugin import roles
from inferdiff.plugin.fixtures import baseline, engine, inputs, judge

__all__ = ["baseline", "engine", "inputs", "judge"]


def pytest_configure(config: pytest.Config) -> None:
    roles.attach(config)
