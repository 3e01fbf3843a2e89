"""What became of each part, from how its jobs ended and what they wrote."""

from __future__ import annotations

import contextlib
import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from acceptance.parts import CALIBRATION, COMPARISONS, RESULTS, TRIALS
from acceptance.running import Ending

GREEN, RED, CUT_SHORT, NOT_STARTED, NO_VERDICT = "green", "red", "cut-short", "not-started", "no-verdict"
_RED_TRIALS = ("missed", "finding without the fault")


@dataclass
class Outcome:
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
    figures: list[dict[str, Any]] = field(default_factory=list)
    """The calibration's."""

    def stored(self) -> dict[str, Any]:
        return vars(self) | {"counts": dict(self.counts)}


def outcome_of(part: str, endings: Sequence[Ending], stop: str, out: Path) -> Outcome:
    """``stop`` says why a job may have been stopped, or not started."""
    found = Outcome(part, jobs=[_stored(ending, out) for ending in endings])
    if not (started := [ending for ending in endings if ending.started is not None]):
        found.reason = stop
        return found
    found.seconds = round(max(each.ended or 0 for each in started) - min(each.started or 0 for each in started), 1)
    failed = [_failure(ending) for ending in started if not _read(ending, found) and not ending.stopped]
    if part == CALIBRATION:
        found.figures = _figures([ending.job.folder / COMPARISONS for ending in started])
    found.finished = len(started) == len(endings) and not any(ending.stopped for ending in started)
    found.reason = " ".join([*failed, *[stop] * (not found.finished)])
    found.outcome = RED if found.red else NO_VERDICT if failed else GREEN if found.finished else CUT_SHORT
    return found


def exit_code(outcomes: Sequence[Outcome]) -> int:
    kinds = {each.outcome for each in outcomes}
    return 1 if RED in kinds else 0 if kinds == {GREEN} else 2


def last_line(log: Path) -> str:
    return log.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2].strip("=! ")[:300]


def _read(ending: Ending, found: Outcome) -> bool:
    """Adds what a job wrote. Returns whether that bears out its exit code: Python also exits 1 for an exception."""
    passed, red = False, len(found.red)
    for row in _rows(ending.job.folder / RESULTS):
        line = "{model} {dtype} {check}: {reason}".format(**row)
        found.counts["accepted" if row["accepted"] else row["verdict"]] += 1
        passed |= row["verdict"] == "pass"
        found.red += [line] * (row["verdict"] in ("diverged", "crashed") and not row["accepted"])
        found.gaps += [line] * (row["kind"] == "internal-error")
    for row in _rows(ending.job.folder / TRIALS):
        found.counts[row["outcome"]] += 1
        passed |= row["outcome"] == "caught"
        if row["outcome"] != "caught":
            lines = found.red if row["outcome"] in _RED_TRIALS else found.gaps
            lines.append("{fault}: {outcome}. {reason}".format(**row))
    return (ending.code == 0 and passed) or (ending.code == 1 and len(found.red) > red)


def _rows(file: Path) -> Iterator[dict[str, Any]]:
    """A job that was killed may have left no file, or half a line."""
    for line in file.read_bytes().splitlines() if file.exists() else ():
        with contextlib.suppress(ValueError):
            yield json.loads(line)


def _failure(ending: Ending) -> str:
    code = ending.code or 0
    how = f"died of signal {-code}" if code < 0 else f"exited {code}" + " with nothing checked" * (code == 0)
    return f"A process {how}: {last_line(ending.job.log).rstrip('.')}."


def _figures(tables: Sequence[Path]) -> list[dict[str, Any]]:
    """A multiple that is not finite is stored as null, as it is in results."""
    if not (tables := [table for table in tables if table.exists() and table.stat().st_size]):
        return []
    from calibration_table import largest_multiples

    rows: list[Any] = largest_multiples(tables).reset_index().to_dict("records")
    return [
        row | {name: round(row[name], 2) if math.isfinite(row[name]) else None for name in ("largest", "limit")}
        for row in rows
    ]


def _stored(ending: Ending, out: Path) -> dict[str, Any]:
    ran = ending.started is not None and ending.ended is not None
    return {
        "folder": ending.job.folder.relative_to(out).as_posix(),
        "command": ["python", *ending.job.arguments],
        "started": round(ending.started or 0, 1) if ran else None,
        "seconds": round((ending.ended or 0) - (ending.started or 0), 1) if ran else None,
        "exit_code": ending.code,
        "stopped": ending.stopped,
    }
