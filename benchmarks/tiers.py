"""Time the two tiers of tests in one run, and print their ratio.

    python benchmarks/tiers.py [PYTEST OPTIONS]

Both tiers get the options, such as `-n 2 --dist loadfile`. The exit code is 1 if a test fails, or if the quick tier
takes more than its share. Run it on a quiet machine on which `scripts/test --all` has run before, since setting up the
pinned engines would count as the time of `--all`.
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from pathlib import Path

LEAST_RATIO = 7
"""`scripts/test --all` is to take at least so many times as long as `scripts/test`."""
SCRIPTS = Path(__file__).resolve().parents[1] / "scripts"


def minutes_for(*arguments: str) -> float:
    """Runs scripts/test on one thread. A missing engine fails the run, because skipped tests would shorten it."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "INFERDIFF_REQUIRE_ENGINES": "1"}
    start = time.perf_counter()
    run = subprocess.run([SCRIPTS / "test", "--quiet", "--durations=10", *arguments], env=environment)
    if run.returncode:
        raise SystemExit(f"{' '.join(['scripts/test', *arguments])} failed, so its time says nothing.")
    return (time.perf_counter() - start) / 60


def main() -> int:
    subprocess.run([SCRIPTS / "setup"], check=True)
    quick = minutes_for(*sys.argv[1:])
    whole = minutes_for("--all", *sys.argv[1:])
    is_met = whole / quick >= LEAST_RATIO
    print(f"scripts/test: {quick:.1f} minutes")
    print(f"scripts/test --all: {whole:.1f} minutes")
    print(f"Ratio: {whole / quick:.1f}; at least {LEAST_RATIO}: {'met' if is_met else 'MISSED'}")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
