"""Gives the benchmarks the helpers in tests/, such as the planted faults and the real servers."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from types import ModuleType

_TESTS = str(Path(__file__).resolve().parents[1] / "tests")


def import_from_tests(name: str) -> ModuleType:
    if _TESTS not in sys.path:
        sys.path.insert(0, _TESTS)
    return importlib.import_module(name)
