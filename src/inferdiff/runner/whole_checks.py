"""Diagnose and replay the findings of checks that draw no cases. Their stored input is the failing call itself."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from inferdiff.checks.subject import Judge
from inferdiff.core.errors import Finding, UsageError, first_line
from inferdiff.core.requests import Request
from inferdiff.diagnose.diagnosis import Diagnosis
from inferdiff.diagnose.shrinking import Case
from inferdiff.diagnose.trials import REQUEST, judge_call, run_earlier, tokens_fit


def replayed(judge: Judge) -> bool:
    """Whether the run replays a stored call. If so, this has made and judged it, in place of the check."""
    stored = judge.subject.options.replay
    if stored is None or REQUEST not in stored:
        return False
    try:
        judge_call(judge, _call(stored))
    except Finding as finding:
        finding.input = stored
        raise
    return True


@contextlib.contextmanager
def diagnosed(judge: Judge) -> Iterator[None]:
    """Around the whole of a check."""
    evidence, start = judge.evidence, time.monotonic()
    try:
        run_earlier(judge, lambda case: judge_call(judge, _call(case)), lambda case: _fits(judge, case))
        yield
        if evidence.finding:
            raise evidence.finding
    except Finding as finding:
        if evidence.diagnosed:
            raise
        if evidence.finding and evidence.accepts(finding):  # it must not hide one from earlier in the check
            finding = finding if evidence.accepts(evidence.finding) else evidence.finding
        raise _diagnosed(judge, finding, time.monotonic() - start) from None


def _diagnosed(judge: Judge, finding: Finding, seconds: float) -> Finding:
    diagnosis = Diagnosis(judge, finding, seconds)
    if finding.scene is None or finding.kind == "drift":  # a golden pins its input
        return diagnosis.run()
    call: Request = finding.scene.call
    case = _sequences(call)
    return diagnosis.run(
        lambda smaller: judge_call(judge, Request(call.method, call.arguments | smaller)),
        case,
        lambda: {name: [[0]] if isinstance(value[0], list) else [0] for name, value in case.items()},
        lambda shrunk: {REQUEST: shrunk.scene.call.to_json()},
    )


def _sequences(call: Request) -> dict[str, Any]:
    return {name: value for name, value in call.to_json()["arguments"].items() if isinstance(value, list)}


def _call(stored: Case) -> Request:
    try:
        return Request.from_json(stored[REQUEST])
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"The stored input is not a call of an engine ({first_line(error)}).") from error


def _fits(judge: Judge, case: Case) -> bool:
    try:
        return all(tokens_fit(value, judge.subject.inputs) for value in _sequences(_call(case)).values())
    except UsageError:
        return False
