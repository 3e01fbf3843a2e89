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

from measuring import Run, measure

ROOT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Row = tuple[str, float, float, float]
"""A figure's name, its earlier value, today's, and the most that their ratio should be."""


def inferdiff(checkout: Path, scratch: Path, *arguments: str) -> Run:
    own = scratch / checkout.name
    variables = f"PYTHONPATH={checkout / 'src'}", f"INFERDIFF_CACHE={own}-cache"
    return measure(
        "env", *variables, sys.executable, "-P", "-m", "inferdiff", *arguments, f"--out={own}-{arguments[0]}"
    )


def check(then: Path, now: Path, scratch: Path) -> Iterator[Row]:
    before, first, second = (inferdiff(each, scratch, "check", MODEL, "--device=cpu") for each in (then, now, now))
    yield "Seconds of the default run", before.seconds, first.seconds, 0.7
    yield "Its peak memory, GB", before.peak, first.peak, 1.0
    yield "Seconds of a second run", before.seconds, second.seconds, 0.5


def sweep(then: Path, now: Path, scratch: Path) -> Iterator[Row]:
    before, after = (inferdiff(each, scratch, "sweep", "--device=cpu") for each in (then, now))
    print(*(line for each in (before, after) for line in each.output.splitlines()[-5:]), sep="\n")
    yield "Seconds of the sweep", before.seconds, after.seconds, 1.0


def setup(then: Path, now: Path, scratch: Path) -> Iterator[Row]:
    before, after = (measure(each / "scripts/inferdiff", "--version") for each in (then, now))
    yield "Seconds of set-up", before.seconds, after.seconds, 0.6


def main() -> int:
    parts = {each.__name__: each for each in (check, sweep, setup)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=[*parts])
    parser.add_argument("--commit", default="6907884")
    parser.add_argument("--rounds", type=int, default=1)
    given = parser.parse_args()
    rows: dict[str, list[Row]] = defaultdict(list)
    for _ in range(given.rounds):
        with tempfile.TemporaryDirectory() as name:
            then, now = (Path(name, each) for each in ("then", "now"))
            for clone, commit in ((then, given.commit), (now, "HEAD")):
                subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
                subprocess.run(["git", "-C", clone, "checkout", "--quiet", commit], check=True)
            for row in (row for part in given.parts for row in parts[part](then, now, Path(name))):
                rows[row[0]].append(row)
                print(f"{row[0]}: {row[2]:.4g} against {row[1]:.4g}", file=sys.stderr)
    missed = False
    for what, measured in rows.items():
        before, after, target = map(statistics.mean, [*zip(*measured, strict=True)][1:])
        print(f"{what}: {after:.4g} against {before:.4g}, a ratio of {after / before:.2f} (target {target})")
        missed |= after / before > target
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
