"""An engine with a LoRA adapter, against a reference that has the adapter merged into its weights."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, cast

from inferdiff.checks.comparison import Comparison, Sides
from inferdiff.checks.evidence import Evidence
from inferdiff.checks.subject import Judge
from inferdiff.core.errors import IN_THE_SCORES, Finding, NotRun
from inferdiff.core.trace import Greedy, Trace


def as_merged(judge: Judge, prompts: Sequence[Sequence[int]], adapted: Sequence[bool]) -> None:
    subject = judge.subject
    assert subject.lora
    engine: Any = subject.bare_engine
    parts = {"recorder": subject.recorder, "text": subject.text, "inputs": subject.inputs}
    sides = {True: cast(Sides, SimpleNamespace(reference=subject.merged_reference, **parts)), False: subject}
    traces = engine.with_lora(subject.lora.folder.absolute(), prompts, adapted, Greedy(subject.inputs.new_tokens))
    for row, (trace, has) in enumerate(zip(traces, adapted, strict=True)):
        try:
            Comparison(sides[has], judge.evidence).equal_up_to_rounding([trace])
        except Finding as finding:
            finding.reason = (
                f"Row {row + 1} of {len(traces)} asks for the {'adapter' if has else 'base'}. {finding.reason}"
            )
            if finding.kind in IN_THE_SCORES and _agrees(sides[not has], trace):
                finding.signs.add("wrong-adapter")
                finding.hint = f"Its scores are those of the model {'without' if has else 'with'} the adapter."
            raise
    if all(_agrees(sides[not has], trace) for trace, has in zip(traces, adapted, strict=True)):
        raise NotRun("the adapter changes the scores by less than rounding does, so ignoring it would pass too")


def _agrees(sides: Sides, trace: Trace) -> bool:
    with contextlib.suppress(Finding, NotRun):
        Comparison(sides, Evidence()).equal_up_to_rounding([trace])
        return True
    return False
