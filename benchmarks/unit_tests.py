"""Time the unit tests where torch and transformers cannot be imported and nothing can be downloaded.

    python benchmarks/unit_tests.py

The exit code is 1 if a test fails, or if they take longer than their budget. Run it on a quiet machine.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BUDGET = 30
"""Seconds, on one core."""
_ROOT = Path(__file__).resolve().parents[1]
_BLOCKED = ("torch", "transformers")


def run_without_torch(*arguments: str) -> subprocess.CompletedProcess[str]:
    """Run pytest with modules in place of the blocked packages that raise. Its child processes get them too."""
    with tempfile.TemporaryDirectory() as scratch:
        for name in _BLOCKED:
            Path(scratch, f"{name}.py").write_text(f"raise ImportError('A unit test must not import {name}.')\n")
        path = os.pathsep.join(filter(None, [scratch, os.environ.get("PYTHONPATH")]))
        offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(Path(scratch, "hub")), "PIP_NO_INDEX": "1"}
        environment = os.environ | offline | {"PYTHONPATH": path, "PYTEST_ADDOPTS": ""}
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
        return subprocess.run(command, cwd=_ROOT, env=environment, capture_output=True, text=True)


def main() -> int:
    start = time.perf_counter()
    run = run_without_torch("tests/unit", "--durations=10")
    seconds = time.perf_counter() - start
    print(run.stdout + run.stderr)
    print(f"{seconds:.0f} s for the whole command; at most {BUDGET}: {'met' if seconds <= BUDGET else 'MISSED'}")
    return int(run.returncode != 0 or seconds > BUDGET)


if __name__ == "__main__":
    sys.exit(main())
