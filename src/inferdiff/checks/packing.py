"""Sequences that are packed into one row, as trainers pack them."""

from __future__ import annotations

from collections.abc import Sequence

from inferdiff.checks.judge import Judge
from inferdiff.core.errors import Finding, NotApplicable
from inferdiff.core.interfaces import TakesForms
from inferdiff.core.trace import Greedy


def rows_stay_apart(engine: TakesForms, judge: Judge, prompts: Sequence[Sequence[int]]) -> None:
    """A model that does not declare packed rows breaks no promise. Trainers pack it all the same, so a user may ask."""
    try:
        traces = engine.in_form("packed", prompts, Greedy(1))
    except NotApplicable as undeclared:
        if not judge.subject.options.checks:
            raise NotApplicable(f"{undeclared}: --check packed_rows tries it all the same") from undeclared
        _try_anyway(engine, judge, prompts, str(undeclared))
    else:
        judge.equal_up_to_rounding(traces)


def _try_anyway(engine: TakesForms, judge: Judge, prompts: Sequence[Sequence[int]], undeclared: str) -> None:
    traces = engine.in_form("packed_anyway", prompts, Greedy(1))
    judge.evidence.note(f"This ran because --check names it, although {undeclared}.")
    judge.equal_up_to_rounding(traces[:1])  # nothing stands before the first, so packing is not what spoils it
    try:
        judge.equal_up_to_rounding(traces[1:])
    except Finding as finding:
        finding.hint = "The first sequence is right, and a later one sees those before it. Train this model unpacked."
        raise
