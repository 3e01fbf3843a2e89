"""One night: run its parts, compare them with the nights before, report, and store."""

from __future__ import annotations

import contextlib
import itertools
import os
import secrets
import signal
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from inferdiff.cli.nightly import rules
from inferdiff.cli.nightly.folders import JUNIT, NIGHTS, SUMMARY, Folders, locked_folders
from inferdiff.cli.nightly.parts import Part, plan_parts
from inferdiff.cli.nightly.running import Runner, blocked
from inferdiff.core.errors import UsageError
from inferdiff.core.options import Options
from inferdiff.core.results import FILE_NAME, Key, Result
from inferdiff.core.words import printable
from inferdiff.environment import missing_device
from inferdiff.plugin import declarations
from inferdiff.report import exports
from inferdiff.report.folder import writing
from inferdiff.report.summary import Summary
from inferdiff.report.terminal import format_summary
from inferdiff.runner.questions import Readers, of_one_model, of_the_run


def run(options: Options, passed_on: Sequence[str], state: Path | None, let_go: Sequence[str]) -> int:
    """Run one night, and return its exit code. ``passed_on`` are the arguments that each run of pytest gets."""
    parts = plan_parts(options)
    with locked_folders(options.out, state) as folders:
        runner = Runner(folders, passed_on)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, runner.stop)
        return _run_night(options, parts, folders, runner, let_go)


def refuse(error: UsageError) -> int:
    print(f"nightly: {printable(str(error))}", file=sys.stderr)
    _add_to_job_summary(f"## inferdiff: No verdict\n\n{exports.fenced(printable(str(error)))}\n")
    return 2


def _run_night(options: Options, parts: Sequence[Part], folders: Folders, runner: Runner, let_go: Sequence[str]) -> int:
    started = datetime.now(UTC)
    readers = declarations.readers()  # it imports the suites, for which a cancelled job would have no time
    earlier = folders.earlier_results()
    folders.put_away_last_report()
    if no_gpu := missing_device(options.device or "cuda"):
        results = [blocked(part, no_gpu) for part in parts]
    else:
        before = rules.last_verdicts(earlier)
        results = [result for part in parts for result in _run_with_repeats(runner, part, options.seed, before)]
    if not results:
        raise UsageError("No check of the chosen suites and names applies to these models and engines.")
    # A cancelled night, or one without its GPU, says nothing about which checks still run. The next passes it over.
    is_stored = not runner.stopped and not no_gpu
    warnings = [] if earlier else [f"{folders.state} holds no earlier night, so there is nothing to compare with."]
    if is_stored:
        earlier, notes = rules.let_go(earlier, results, let_go)
        warnings += notes
        results = rules.with_losses(results, rules.last_verdicts(earlier))
    else:
        warnings.append("This night is not stored, and lets go of no check." if let_go else "This night is not stored.")
    if options.settings_note:
        warnings.append(options.settings_note)
    _as_one_run(results, options, readers, started, warnings)
    summary = Summary(results)
    if is_stored:
        summary.compare_with(earlier, rounds=NIGHTS + 1)
    _report(summary, folders.out, options.seed)
    if is_stored:  # last: a night that nobody was told of must not use up its news
        folders.store(rules.to_keep([*earlier, *results]))
    return summary.exit_code


def _run_with_repeats(runner: Runner, part: Part, seed: int, before: dict[Key, Result]) -> list[Result]:
    results = runner.run(part, seed, part.name)
    for old_seed, doubted in rules.to_repeat(results, before, seed).items():
        repeated = runner.run(part.narrowed_to(doubted), old_seed, f"{part.name}-seed-{old_seed}")
        results = rules.with_repeats(results, doubted, repeated)
    return results


def _asks_for_output(result: Result) -> bool:
    """Whether the part that gave this result had selected a check of the model's output."""
    return any(question.get("output") for question in result.run.get("asked", ()))


def _as_one_run(
    results: Sequence[Result], options: Options, readers: Readers, started: datetime, warnings: list[str]
) -> None:
    """Mark the results of all parts as those of one run, since the history counts a night as one.

    Each result keeps its own seed, interpreter and releases.
    """
    # The last result of each part has that part's final warnings.
    warnings_by_part = {result.run.get("id"): result.run.get("warnings", []) for result in results}
    all_warnings = itertools.chain(warnings, *warnings_by_part.values())
    # The job names each part's models and checks itself, so the questions are those of the job's own options.
    planned = [vars(result) | {"compares_output": _asks_for_output(result)} for result in results]
    asked = [*of_the_run(options, planned, readers)]
    for model, engine in dict.fromkeys((result.model, result.engine) for result in results):
        asked += of_one_model(options, model, engine, planned, readers, named=options.names_models)
    night = {
        "narrowed": options.chooses_checks,
        "asked": [question.stored() for question in asked],
        "no_check": {name: suites for result in results for name, suites in result.run.get("no_check", {}).items()},
        "id": f"{started:%Y%m%dT%H%M%SZ}-{secrets.token_hex(3)}",
        "started": started.isoformat(timespec="seconds"),
        "planned": len(results),
        "warnings": list(dict.fromkeys(all_warnings)),
    }
    for result in results:
        result.run = {"profile": options.profile, "seed": options.seed, "environment": {}} | result.run | night


def _report(summary: Summary, out: Path, seed: int) -> None:
    """Write and print the report. The page comes last: it is slow, and a cancelled job has only seconds."""
    repeat = f"Seed {seed}: the same command with `--seed {seed}` repeats this night."
    markdown = f"{exports.as_markdown(summary)}\n{repeat}\n"
    files = {FILE_NAME: "".join(map(Result.to_line, summary.results)), JUNIT: exports.as_junit(summary)}
    with writing(out):
        for name, text in (files | {SUMMARY: markdown}).items():
            (out / name).write_text(text, encoding="utf-8", errors="backslashreplace")
    _add_to_job_summary(markdown)
    from inferdiff.report.html import write_report

    text = f"{format_summary(summary, out, write_report(summary, out))}\n{repeat}"
    if os.environ.get("GITHUB_ACTIONS"):  # or the runner would obey a command in a model's output
        token = secrets.token_hex(16)
        text = f"::stop-commands::{token}\n{text}\n::{token}::"
    with contextlib.suppress(OSError):  # the terminal may be gone
        print(text, flush=True)


def _add_to_job_summary(markdown: str) -> None:
    if name := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(name).open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(markdown)
        except OSError as error:
            print(f"nightly: Cannot write the job summary to {name}: {error.strerror}.", file=sys.stderr)
