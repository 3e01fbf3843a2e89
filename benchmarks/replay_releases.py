"""Replay real bugs: each check must be red under the release that has the bug, and green under the one that fixed it.

This installs those releases with pip and runs them. Exit code 0: every pair was red, then green. 1: one was not.
2: a release gave no verdict.
"""

from __future__ import annotations

import argparse
import gc
import sys

from inferdiff.cli.releases.findings import Trial
from inferdiff.core.errors import UsageError
from inferdiff.core.words import printable
from release_pairs import exit_code, read_pairs

WORDS = {"bad": "red", "good": "green", "skip": "no verdict"}
ROW = "{:<26} {:<13} {:<19} {:<19} {}"


def as_expected(before: Trial, after: Trial) -> bool:
    return not exit_code([(before, after)])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="pairs of fixtures/release_pairs.toml (default: all)")
    try:
        pairs = read_pairs(parser.parse_args().names)
    except UsageError as error:
        parser.error(str(error))
    print(ROW.format("Pair", "Package", "With the bug", "With the fix", "Check"), flush=True)
    outcomes = []
    for pair in pairs:
        before = pair.run(pair.red)
        after = pair.run(pair.green)
        gc.freeze()  # the collector would otherwise walk all of torch and transformers again and again
        outcomes.append((before, after))
        cells = f"{pair.red} {WORDS[before.outcome]}", f"{pair.green} {WORDS[after.outcome]}"
        print(ROW.format(pair.name, pair.package, *cells, f"{pair.check} on {pair.model}"))
        print(f"    {pair.red}: {printable(before.reason)}", flush=True)
        if not as_expected(before, after):
            print(f"    {pair.green}: {printable(after.reason)}", flush=True)
    print(
        f"\n{sum(as_expected(*both) for both in outcomes)} of {len(pairs)} were red before the fix and green after it."
    )
    return exit_code(outcomes)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
