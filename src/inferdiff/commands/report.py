"""``inferdiff report``."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from inferdiff.report.results import read_results
from inferdiff.report.summary import Summary
from inferdiff.report.terminal import format_summary, printable

HELP = "build one report from stored results"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="DIR", nargs="+", type=Path, help="a folder with a results.jsonl")
    parser.add_argument("--out", metavar="DIR", type=Path, help="default: DIR itself, or reports/merged for several")


def run(parsed: argparse.Namespace) -> int:
    from inferdiff.report.folder import prepare
    from inferdiff.report.html import write_report

    sources = {path.resolve(): path for path in parsed.folders}.values()
    stored = [(path if path.is_dir() else path.parent, *read_results(path)) for path in sources]
    out = parsed.out or (stored[0][0] if len(stored) == 1 else Path("reports/merged"))
    for folder, results, warnings in stored:
        for warning in warnings:
            print(f"inferdiff: {printable(warning)}", file=sys.stderr)
        for result in results:
            result.repro = result.repro and os.path.relpath(folder / result.repro, out)
    summary = Summary([result for _, results, _ in stored for result in results])
    prepare(out)
    print(format_summary(summary, out, write_report(summary, out)))
    return summary.exit_code
