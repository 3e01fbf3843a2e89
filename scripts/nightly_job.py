"""The nightly job: every part under a fresh seed, one report, and a comparison with the nights before."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import secrets
import signal
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import nightly_rules as rules
from inferdiff.errors import UsageError
from inferdiff.options import Options, add_flags, count, from_flags
from inferdiff.report import exports
from inferdiff.report.folder import writing
from inferdiff.report.results import FILE_NAME, Key, Result
from inferdiff.report.summary import Summary
from inferdiff.report.terminal import format_summary, printable
from nightly_folders import JUNIT, NIGHTS, SUMMARY, Folders, taken
from nightly_parts import Part, plan_parts
from nightly_running import Runner, blocked

_LEFT_OUT = ("quantize", "budget", "served_model", "update_goldens", "shard")
"""These flags would not suit every part."""
_BY_PART = ("device", "seed", "out", "engines", "dtypes", "checks", "python")
_HELP = {
    "--device": "cpu, cuda or cuda:N (default: cuda)",
    "--seed": "repeat the night that had this seed (default: a fresh one)",
    "--out": "where tonight's report goes (default: reports/nightly)",
    "--profile": "how hard to search (default: nightly)",
    "--engine": "run only this engine's part; repeatable",
}


def main(arguments: Sequence[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    parsed = _parser().parse_args(arguments)
    try:
        options = from_flags(parsed)
        parts = plan_parts(options)
        with taken(options.out, parsed.state or options.out / "state") as folders:
            runner = Runner(folders, _passed_on(parsed, options))
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, runner.stop)
            return _night(options, parts, folders, runner, parsed.let_go)
    except UsageError as error:
        print(f"nightly: {printable(str(error))}", file=sys.stderr)
        _add_to_job_summary(f"## inferdiff: No verdict\n\n{exports.fenced(printable(str(error)))}\n")
        return 2


def _night(options: Options, parts: Sequence[Part], folders: Folders, runner: Runner, let_go: Sequence[str]) -> int:
    started = datetime.now(UTC)
    earlier = folders.earlier_results()
    folders.put_away_last_report()
    if no_gpu := _missing(options.device or "cuda"):
        results = [blocked(part, no_gpu) for part in parts]
    else:
        before = rules.last_verdicts(earlier)
        results = [result for part in parts for result in _run(runner, part, options.seed, before)]
    if not results:
        raise UsageError("No check of the chosen suites and names applies to these models and engines.")
    # A cancelled night, or one without its GPU, says nothing about which checks still run. The next passes it over.
    counts = not runner.stopped and not no_gpu
    warnings = [] if earlier else [f"{folders.state} holds no earlier night, so there is nothing to compare with."]
    if counts:
        earlier, said = rules.let_go(earlier, results, let_go)
        results, warnings = rules.with_losses(results, rules.last_verdicts(earlier)), warnings + said
    else:
        warnings.append("This night is not stored, and lets go of no check." if let_go else "This night is not stored.")
    _as_one_run(results, options, started, [*warnings, *filter(None, [options.settings_note])])
    summary = Summary(results)
    if counts:
        summary.compare_with(earlier, rounds=NIGHTS + 1)
    _report(summary, folders.out, options.seed)
    if counts:  # last: a night that nobody was told of must not use up its news
        folders.store(rules.to_keep([*earlier, *results]))
    return summary.exit_code


def _missing(device: str) -> str | None:
    if device == "cpu":
        return None
    from inferdiff.harness.environment import missing_device  # imports torch

    return missing_device(device)


def _run(runner: Runner, part: Part, seed: int, before: dict[Key, Result]) -> list[Result]:
    results = runner.run(part, seed, part.name)
    for old_seed, doubted in rules.to_repeat(results, before, seed).items():
        repeated = runner.run(part.narrowed_to(doubted), old_seed, f"{part.name}-seed-{old_seed}")
        results = rules.with_repeats(results, doubted, repeated)
    return results


def _as_one_run(results: Sequence[Result], options: Options, started: datetime, warnings: list[str]) -> None:
    """History counts runs, and a night is one of them. Each result keeps its own seed, interpreter and releases."""
    finals = {result.run.get("id"): result.run.get("warnings", []) for result in results}
    night = {
        "id": f"{started:%Y%m%dT%H%M%SZ}-{secrets.token_hex(3)}",
        "started": started.isoformat(timespec="seconds"),
        "planned": len(results),
        "warnings": list(dict.fromkeys([*warnings, *(each for final in finals.values() for each in final)])),
    }
    for result in results:
        result.run = {"profile": options.profile, "seed": options.seed, "environment": {}} | result.run | night


def _report(summary: Summary, out: Path, seed: int) -> None:
    """The page comes last: it is the slowest, and a cancelled job has only seconds."""
    repeat = f"Seed {seed}: `scripts/nightly --seed {seed}` repeats this night."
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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scripts/nightly",
        description=__doc__,
        epilog="Exit code 0: green. 1: a finding that is not accepted. 2: a lost check, no GPU, or another gap.",
        allow_abbrev=False,
    )
    add = parser.add_argument

    def add_as_ours(flag: str, **how: Any) -> None:
        how["help"] = _HELP.get(flag, how["help"])
        add(flag, **how)

    add("--model", dest="inferdiff_models", action="append", metavar="MODEL", help="check only this one; repeatable")
    add("--reference", dest="inferdiff_reference", metavar="MODEL", help="the original that they were converted from")
    add_flags(add_as_ours, without=_LEFT_OUT)
    add("-n", type=count, metavar="N", help="processes of pytest-xdist")
    add("--state", type=Path, metavar="DIR", help="what is kept between nights (default: state, within --out)")
    let_go = f"stop expecting the lost checks whose line has all these words, or {rules.EVERYTHING}; repeatable"
    add("--let-go", action="append", default=[], metavar="WORDS", help=let_go)
    parser.set_defaults(inferdiff_device="cuda", inferdiff_profile="nightly", inferdiff_out=Path("reports/nightly"))
    parser.set_defaults(inferdiff_seed=secrets.randbelow(10**9))
    return parser


def _passed_on(parsed: argparse.Namespace, options: Options) -> list[str]:
    """The flags that every part gets. Pytest reads the user's settings itself."""
    arguments = [f"--numprocesses={parsed.n}"] if parsed.n else []
    arguments += [f"--inferdiff-reference={options.reference}"] if options.reference else []

    def add(flag: str, dest: str, **how: Any) -> None:
        if (value := getattr(parsed, dest)) is None:
            return
        if "nargs" in how:
            arguments.extend([flag, *(str(path.absolute()) for path in value)])
        else:
            values = value if isinstance(value, list) else [value]
            arguments.extend(f"{flag}={each:f}" if isinstance(each, float) else f"{flag}={each}" for each in values)

    add_flags(add, prefix="inferdiff-", without=(*_LEFT_OUT, *_BY_PART))
    return arguments


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
