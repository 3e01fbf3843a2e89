"""The script for a result that depends on the calls before it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from inferdiff.checks.judge import Judge
from inferdiff.core.calls import Generate, InSession
from inferdiff.core.errors import Crash, Finding
from inferdiff.core.trace import Greedy
from inferdiff.engines.scripts import Assertion, NeedsInferdiff, Steps
from inferdiff.engines.sessions import NEW_TOKENS


def steps(call: InSession, finding: Finding, judge: Judge) -> Steps:
    """The script takes all steps on one model, and the last again on a fresh model with the same settings."""
    order = (finding.input or {}).get("calls") or list(call.steps)
    last = order[-1]
    arguments = {"steps": order, "fresh_steps": [*_settings_in_force(order), last], "new_tokens": NEW_TOKENS}
    if isinstance(finding, Crash):
        return Steps(call.method, arguments, None, setup=None)
    if finding.kind != "state":
        raise NeedsInferdiff("it needs inferdiff's pass in higher precision")
    expected = {"tolerance": _tolerance(last, judge), "is_a_search": last["call"] == "search"}
    return Steps(call.method, arguments, Assertion("same_as_fresh", expected, fits_any_model=True), setup=None)


def _settings_in_force(order: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """The last step for each setting that has been changed since the last reset."""
    changes: dict[str, Mapping[str, Any]] = {}
    for step in order:
        if step["call"] == "reset":
            changes.clear()
        elif step["call"] == "set":
            changes[step["name"]] = step
    return list(changes.values())


def _tolerance(step: Mapping[str, Any], judge: Judge) -> float:
    """How far rounding can move the scores of this step. For a search, that is a beam's score for each token."""
    [trace] = judge.sides.recorder.run(Generate.of([step["prompt"]], Greedy(NEW_TOKENS)))
    rescored, floor = judge.rescore(judge.comparable(trace))
    if step["call"] == "search":
        total_by_chance = NEW_TOKENS * math.log(rescored.truth.shape[-1])
        tolerance = floor.limit("beam-score") * floor.of_sum(total_by_chance) / NEW_TOKENS
    else:
        tolerance = floor.limit("logits/worst") * floor.logprob.max()
    return float(f"{tolerance:.2g}")
