"""``inferdiff report``."""

from __future__ import annotations

import argparse
import gc
import os
import sys
from pathlib import Path

from inferdiff.core.errors import UsageError
from inferdiff.core.results import FILE_NAME, read_all
from inferdiff.report.summary import Summary
from inferdiff.report.terminal import format_summary, printable

HELP = "build one report from stored results: of one run, of the parts of a job, or of a history"
_EXPORTS = {"csv": "one row for each result", "junit": "JUnit XML", "markdown": "a summary in Markdown"}


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="DIR", nargs="+", type=Path, help="a folder with a results.jsonl")
    parser.add_argument("--out", metavar="DIR", type=Path, help="default: DIR itself, or reports/merged for several")
    for name, what in _EXPORTS.items():
        parser.add_argument(f"--{name}", metavar="FILE", type=Path, help=f"also write {what}")


def run(parsed: argparse.Namespace) -> int:
    gc.disable()  # results hold no cycles, and the collector would spend a third of the time looking for some
    try:
        return _report(parsed)
    finally:
        gc.enable()


def _report(parsed: argparse.Namespace) -> int:
    from inferdiff.report import exports
    from inferdiff.report.folder import REPORT_NAME, prepare
    from inferdiff.report.html import write_report

    stored, warnings = read_all(parsed.folders)
    folders = {path: path if path.is_dir() else path.parent for path in stored}
    out = parsed.out or (next(iter(folders.values())) if len(stored) == 1 else Path("reports/merged"))
    wanted = _exports(parsed, [out / REPORT_NAME, *stored])
    for warning in warnings:
        print(f"inferdiff: {printable(warning)}", file=sys.stderr)
    for path, results in stored.items():
        for result in results:
            result.repro = result.repro and os.path.relpath(folders[path] / result.repro, out)
            result.bug_report = result.bug_report and os.path.relpath(folders[path] / result.bug_report, out)
    summary = Summary([result for results in stored.values() for result in results])
    summary.look_back(*dict.fromkeys(folders.values()))
    prepare(out)
    print(format_summary(summary, out, write_report(summary, out)))
    writers = {"csv": exports.as_csv, "junit": exports.as_junit, "markdown": exports.as_markdown}
    for name, file in wanted.items():
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(writers[name](summary), encoding="utf-8", errors="backslashreplace", newline="")
        except OSError as error:
            raise UsageError(f"Cannot write --{name} to {file}: {error.strerror}.") from error
    return summary.exit_code


def _exports(parsed: argparse.Namespace, kept: list[Path]) -> dict[str, Path]:
    wanted = {name: file for name in _EXPORTS if (file := getattr(parsed, name))}
    taken = {path.resolve() for path in kept}
    for name, file in wanted.items():
        if file.is_dir():
            raise UsageError(f"--{name} needs a file, and {file} is a folder.")
        if file.resolve() in taken or file.name == FILE_NAME:
            raise UsageError(f"--{name} would write over {file}, which holds results, the report or another export.")
        taken.add(file.resolve())
    return wanted
