"""The entry of each part in an acceptance's summary, from how its jobs ended and what they wrote."""

from __future__ import annotations

import contextlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from acceptance.parts import RESULTS, TRIALS
from acceptance.running import JobRun
from inferdiff.core.errors import UsageError
from inferdiff.core.results import INTERNAL_ERROR, read_results

GREEN = "green"
RED = "red"
CUT_SHORT = "cut-short"
NOT_STARTED = "not-started"
NO_VERDICT = "no-verdict"
_RED_TRIALS = ("missed", "finding without the fault")
_MOST_LINES = 8


@dataclass
class Outcome:
    """Its fields are the keys of a part in ``summary.json``."""

    part: str
    outcome: str = NOT_STARTED
    finished: bool = False
    seconds: float | None = None
    """From the start of its first job to the end of its last."""
    reason: str = ""
    """Why it did not finish with a verdict."""
    counts: Counter[str] = field(default_factory=Counter)
    """Checks by verdict, or faults by outcome."""
    red: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    """The faults without a verdict, and the checks that a fault of inferdiff's own stopped."""
    jobs: list[dict[str, Any]] = field(default_factory=list)

    def as_text(self) -> str:
        seconds = "" if self.seconds is None else f"{self.seconds:.0f} s"
        counts = ", ".join(f"{count:,} {name}" for name, count in self.counts.most_common())
        heading = f"{self.part:<16} {self.outcome:<12} {seconds:>6}  {counts}".rstrip()
        details = [self.reason, *_first_lines(self.red), *_first_lines(self.gaps)]
        return "\n    ".join([heading, *filter(None, details)])


def outcome_of(part: str, runs: Sequence[JobRun], why_stopped: str, out: Path) -> Outcome:
    """``why_stopped`` is the reason for any job that was stopped or did not start."""
    outcome = Outcome(part, jobs=[_job_entry(run, out) for run in runs])
    started = [run for run in runs if run.started is not None]
    if not started:
        outcome.reason = why_stopped
        return outcome
    outcome.seconds = round(max(run.ended or 0 for run in started) - min(run.started or 0 for run in started), 1)
    outcome.finished = len(started) == len(runs) and not any(run.stopped for run in started)
    failures = []
    for run in started:
        has_a_verdict = _add_verdicts(run, outcome)
        if not has_a_verdict and not run.stopped:
            failures.append(_failure(run))
    outcome.reason = " ".join(failures if outcome.finished else [*failures, why_stopped])
    if outcome.red:
        outcome.outcome = RED
    elif failures:
        outcome.outcome = NO_VERDICT
    else:
        outcome.outcome = GREEN if outcome.finished else CUT_SHORT
    return outcome


def exit_code(outcomes: Sequence[Outcome]) -> int:
    kinds = {outcome.outcome for outcome in outcomes}
    if RED in kinds:
        return 1
    return 0 if kinds == {GREEN} else 2


def _add_verdicts(run: JobRun, outcome: Outcome) -> bool:
    """Add what a job wrote. Returns whether that bears out its exit code: Python also exits 1 for an exception."""
    red_before = len(outcome.red)
    has_a_pass = _add_results(run.job.folder / RESULTS, outcome)
    caught_a_fault = _add_trials(run.job.folder / TRIALS, outcome)
    if run.exit and run.exit.code == 0:
        return has_a_pass or caught_a_fault
    return run.exit is not None and run.exit.code == 1 and len(outcome.red) > red_before


def _add_results(file: Path, outcome: Outcome) -> bool:
    """Returns whether a check passed."""
    try:
        results, _ = read_results(file)
    except UsageError:  # the job wrote none
        return False
    for result in results:
        outcome.counts["accepted" if result.accepted else result.verdict] += 1
        line = f"{result.model} {result.dtype} {result.check}: {result.reason}"
        if result.is_red:
            outcome.red.append(line)
        elif result.kind == INTERNAL_ERROR:
            outcome.gaps.append(line)
    return any(result.verdict == "pass" for result in results)


def _add_trials(file: Path, outcome: Outcome) -> bool:
    """Returns whether a planted fault was caught."""
    trials = []
    for line in file.read_bytes().splitlines() if file.exists() else ():
        with contextlib.suppress(ValueError):  # a job that was killed may have left half a line
            trials.append(json.loads(line))
    for trial in trials:
        outcome.counts[trial["outcome"]] += 1
        description = "{fault}: {outcome}. {reason}".format(**trial)
        if trial["outcome"] in _RED_TRIALS:
            outcome.red.append(description)
        elif trial["outcome"] != "caught":
            outcome.gaps.append(description)
    return any(trial["outcome"] == "caught" for trial in trials)


def _failure(run: JobRun) -> str:
    how = "exited with nothing checked" if run.exit and run.exit.code == 0 else run.exit
    return f"A process {how}: {run.last_line.rstrip('.')}."


def _job_entry(run: JobRun, out: Path) -> dict[str, Any]:
    started = seconds = None
    if run.started is not None and run.ended is not None:
        started = round(run.started, 1)
        seconds = round(run.ended - run.started, 1)
    return {
        "folder": run.job.folder.relative_to(out).as_posix(),
        "command": ["python", *run.job.arguments],
        "started": started,
        "seconds": seconds,
        "exit_code": run.exit.code if run.exit else None,
        "stopped": run.stopped,
    }


def _first_lines(lines: Sequence[str]) -> list[str]:
    shown = [" ".join(line.split())[:240] for line in lines[:_MOST_LINES]]
    if len(lines) > _MOST_LINES:
        shown.append(f"summary.json has {len(lines) - _MOST_LINES:,} more.")
    return shown
