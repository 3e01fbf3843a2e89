"""A worker in another environment: an older Python, or one with broken packages."""

import contextlib
import subprocess
import sys

import pytest

from inferdiff.core.errors import NotInstalled
from inferdiff.worker.client import Worker


def test_a_package_that_is_missing_or_broken_is_no_fault_of_inferdiff(tmp_path):
    (tmp_path / "broken.py").write_text("raise ValueError('numpy.dtype size changed')")
    with contextlib.closing(Worker(sys.executable, 60)) as worker:
        worker.build("site:addsitedir", str(tmp_path))
        with pytest.raises(NotInstalled, match="dtype size changed"):
            worker.build("importlib:import_module", "broken")
        with pytest.raises(NotInstalled, match="no_such_package"):
            worker.build("importlib:import_module", "no_such_package")
        with pytest.raises(RuntimeError, match="in the worker"):
            worker.build("importlib:import_module", "inferdiff.no_such_module")
        with pytest.raises(RuntimeError, match="in the worker"):
            worker.build("builtins:int", "one")


def test_a_worker_starts_without_strenum_and_utc_which_came_with_python_3_11():
    without = "import datetime, enum, numpy; del datetime.UTC, enum.StrEnum"
    modules = ", ".join(f"inferdiff.{name}" for name in ("worker.serve", "worker.probe", "engines.third_party.engine"))
    subprocess.run([sys.executable, "-c", f"{without}; import {modules}"], check=True)
