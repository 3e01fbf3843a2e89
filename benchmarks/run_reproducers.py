"""Run the scripts of a run's findings where inferdiff cannot be imported, and count those that show their finding."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from from_tests import import_from_tests
from inferdiff.core.results import read_results
from inferdiff.models.files import resolve

SHORT = 60
"""The lines that nine scripts in ten should keep to."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the output folder of a run or a sweep")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take only every Nth finding")
    parser.add_argument("--healthy", action="store_true", help="also run each on tiny:llama or tiny:t5, if it can")
    parser.add_argument("--lengths", action="store_true", help="only count the lines, and run nothing")
    options = parser.parse_args()
    results, _ = read_results(options.folder)
    scripts = [options.folder / result.repro for result in results if result.repro][:: options.every]
    standalone = [script for script in scripts if "This script needs inferdiff" not in script.read_text("utf-8")]
    print(f"Of {len(scripts)} scripts, {len(scripts) - len(standalone)} need inferdiff.")
    if standalone:
        print_lengths(standalone)
    if standalone and not options.lengths:
        for outcome, count in sorted(run_all(standalone, also_healthy=options.healthy).items()):
            print(f"  {count} {outcome}")


def print_lengths(scripts: Sequence[Path]) -> None:
    lengths = sorted(len(script.read_text("utf-8").splitlines()) for script in scripts)
    short = sum(length <= SHORT for length in lengths)
    print(f"The others have {lengths[0]} to {lengths[-1]} lines, with a median of {statistics.median(lengths):g}.")
    print(f"{short} of {len(lengths)} have at most {SHORT} ({short / len(lengths):.0%}).")
    for tens, count in sorted(Counter((length - 1) // 10 for length in lengths).items()):
        print(f"  {10 * tens + 1} to {10 * tens + 10} lines: {count}")


def run_all(scripts: Sequence[Path], *, also_healthy: bool) -> Counter[str]:
    """Counts the exit codes, and prints each script that ends otherwise than it should."""
    counts: Counter[str] = Counter()
    with contextlib.closing(import_from_tests("forking").Forks()) as forks, tempfile.TemporaryDirectory() as scratch:
        healthy = {name: resolve(f"tiny:{name}", Path(scratch)).folder for name in ("llama", "t5") if also_healthy}
        for script in scripts:
            text = script.read_text("utf-8")
            runs: list[tuple[str, list[Path], int]] = [("on their own model", [], 1)]
            if also_healthy and "models/tiny_" in text and "of the same model" not in text:
                runs.append(("on a healthy one", [healthy["t5" if "Seq2Seq" in text else "llama"]], 0))
            for where, arguments, right_code in runs:
                code, output = forks.run(script, *arguments)
                counts[f"exit {code} {where}"] += 1
                if code != right_code:
                    print(f"{script.name} exits {code} {where}: {output.strip().splitlines()[-1:]}", flush=True)
    return counts


if __name__ == "__main__":
    main()
