"""Time today's default run, sweep and set-up beside those of an earlier commit, in one run.

    python benchmarks/beside_release.py [check] [sweep] [setup] [--commit 6907884] [--rounds N]

Both commits run under this interpreter, each with a cache that starts empty. Set-up makes a .venv in a fresh clone.
A shared machine's speed drifts, so with several rounds each ratio is that of the means.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from measuring import Run, measure

ROOT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Figure(NamedTuple):
    name: str
    earlier: float
    today: float
    target: float
    """The most that today's value should be, as a multiple of the earlier one."""


def inferdiff(checkout: Path, scratch: Path, *arguments: str) -> Run:
    """Runs the command of one checkout, with a cache of its own."""
    own = scratch / checkout.name
    variables = f"PYTHONPATH={checkout / 'src'}", f"INFERDIFF_CACHE={own}-cache"
    return measure(
        "env", *variables, sys.executable, "-P", "-m", "inferdiff", *arguments, f"--out={own}-{arguments[0]}"
    )


def check(then: Path, now: Path, scratch: Path) -> Iterator[Figure]:
    before, first, second = (inferdiff(clone, scratch, "check", MODEL, "--device=cpu") for clone in (then, now, now))
    yield Figure("Seconds of the default run", before.seconds, first.seconds, 0.7)
    yield Figure("Its peak memory, GB", before.peak, first.peak, 1.0)
    yield Figure("Seconds of a second run", before.seconds, second.seconds, 0.5)


def sweep(then: Path, now: Path, scratch: Path) -> Iterator[Figure]:
    before, after = (inferdiff(clone, scratch, "sweep", "--device=cpu") for clone in (then, now))
    for run in (before, after):
        print(*run.output.splitlines()[-5:], sep="\n")
    yield Figure("Seconds of the sweep", before.seconds, after.seconds, 1.0)


def setup(then: Path, now: Path, scratch: Path) -> Iterator[Figure]:
    before = measure(then / "scripts/inferdiff", "--version")
    after = measure(now / "scripts/setup", "check")
    yield Figure("Seconds of set-up", before.seconds, after.seconds, 0.6)


PARTS = {"check": check, "sweep": sweep, "setup": setup}


def clone_at(commit: str, folder: Path) -> Path:
    subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
    subprocess.run(["git", "-C", folder, "checkout", "--quiet", commit], check=True)
    return folder


def one_round(commit: str, parts: list[str]) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        then = clone_at(commit, Path(scratch, "then"))
        now = clone_at("HEAD", Path(scratch, "now"))
        for part in parts:
            yield from PARTS[part](then, now, Path(scratch))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--commit", default="6907884")
    parser.add_argument("--rounds", type=int, default=1)
    given = parser.parse_args()
    rounds: dict[str, list[Figure]] = defaultdict(list)
    for _ in range(given.rounds):
        for figure in one_round(given.commit, given.parts):
            rounds[figure.name].append(figure)
            print(f"{figure.name}: {figure.today:.4g} against {figure.earlier:.4g}", file=sys.stderr)
    missed = False
    for name, figures in rounds.items():
        before = statistics.mean(figure.earlier for figure in figures)
        after = statistics.mean(figure.today for figure in figures)
        target = figures[0].target
        print(f"{name}: {after:.4g} against {before:.4g}, a ratio of {after / before:.2f} (target {target})")
        missed |= after / before > target
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
