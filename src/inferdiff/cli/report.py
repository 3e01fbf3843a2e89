"""``inferdiff report``: build a page and exports from stored results."""

from __future__ import annotations

import argparse
import contextlib
import gc
import os
import sys
from pathlib import Path

from inferdiff.core.errors import UsageError
from inferdiff.core.results import FILE_NAME, Result, read_all
from inferdiff.core.words import printable
from inferdiff.report.summary import Summary
from inferdiff.report.terminal import format_summary
from inferdiff.settings.flags import path_name

HELP = "build one report from stored results: of one run, of the parts of a job, or of a history"
_EXPORTS = {"csv": "one row for each result", "junit": "JUnit XML", "markdown": "a summary in Markdown"}
_MERGED = Path("reports/merged")


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="DIR", nargs="+", type=path_name, help="a folder with a results.jsonl")
    parser.add_argument(
        "--out", metavar="DIR", type=path_name, help="default: DIR itself, or reports/merged for several"
    )
    for name, what in _EXPORTS.items():
        parser.add_argument(f"--{name}", metavar="FILE", type=path_name, help=f"also write {what}")


def run(parsed: argparse.Namespace) -> int:
    gc.disable()  # results hold no cycles, and the collector would spend a third of the time looking for some
    try:
        return _report(parsed)
    finally:
        gc.enable()


def _report(parsed: argparse.Namespace) -> int:
    from inferdiff.report.folder import REPORT_NAME, prepare
    from inferdiff.report.html import write_report

    try:
        stored, warnings = read_all(parsed.folders)
    except UsageError as error:
        with contextlib.suppress(UsageError):  # the first error says more
            _withdraw(parsed, error)
        raise
    folders = {path: path if path.is_dir() else path.parent for path in stored}
    out = parsed.out or (next(iter(folders.values())) if len(stored) == 1 else _MERGED)
    wanted = _export_files(parsed, [out / REPORT_NAME, *stored])
    for name, file in wanted.items():
        if _is_the_users(file):
            raise UsageError(f"--{name} would write over {file}, which inferdiff did not write. Name another file.")
    for warning in warnings:
        _warn(warning)
    for path, results in stored.items():
        for result in results:
            result.repro = result.repro and os.path.relpath(folders[path] / result.repro, out)
            result.bug_report = result.bug_report and os.path.relpath(folders[path] / result.bug_report, out)
    summary = Summary([result for results in stored.values() for result in results])
    summary.look_back(*dict.fromkeys(folders.values()))
    prepare(out)
    print(format_summary(summary, out, write_report(summary, out)))
    _export(summary, wanted)
    return summary.exit_code


def _withdraw(parsed: argparse.Namespace, error: UsageError) -> None:
    """Without results to report, the page and the exports of an earlier call must not pass for this one's."""
    from inferdiff.report.folder import make_way

    nothing = Result(
        "inferdiff", "report", ", ".join(map(str, parsed.folders)), "any", "any", "any", "not-run", str(error)
    )
    wanted = _export_files(parsed, parsed.folders)
    out = parsed.out or (_MERGED if len(parsed.folders) > 1 else None)
    if out and not (out / FILE_NAME).exists():
        moved = make_way(out)
        if moved:
            _warn(moved)
    _export(Summary([nothing]), {name: file for name, file in wanted.items() if not _is_the_users(file)})


def _is_the_users(file: Path) -> bool:
    """Whether a file holds something other than an export. An empty file or a pipe has nothing to lose."""
    from inferdiff.report.folder import is_export

    return file.is_file() and file.stat().st_size > 0 and not is_export(file)


def _export(summary: Summary, wanted: dict[str, Path]) -> None:
    from inferdiff.report import exports

    writers = {"csv": exports.as_csv, "junit": exports.as_junit, "markdown": exports.as_markdown}
    for name, file in wanted.items():
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(writers[name](summary), encoding="utf-8", errors="backslashreplace", newline="")
        except OSError as error:
            raise UsageError(f"Cannot write --{name} to {file}: {error.strerror}.") from error


def _warn(sentence: str) -> None:
    print(f"inferdiff: {printable(sentence)}", file=sys.stderr)


def _export_files(parsed: argparse.Namespace, kept: list[Path]) -> dict[str, Path]:
    """The file for each export that the user asked for. None may be one of ``kept``, or another export."""
    wanted = {name: file for name in _EXPORTS if (file := getattr(parsed, name))}
    taken = {path.resolve() for path in kept}
    for name, file in wanted.items():
        if file.is_dir():
            raise UsageError(f"--{name} needs a file, and {file} is a folder.")
        if file.resolve() in taken or file.name == FILE_NAME:
            raise UsageError(f"--{name} would write over {file}, which holds results, the report or another export.")
        taken.add(file.resolve())
    return wanted
