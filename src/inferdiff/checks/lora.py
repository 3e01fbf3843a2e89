"""An engine with a LoRA adapter, against a reference that has the adapter merged into its weights."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, cast

from inferdiff.checks import lora_strength
from inferdiff.checks.comparison import Comparison, Sides
from inferdiff.checks.evidence import Evidence
from inferdiff.checks.subject import Judge, Subject
from inferdiff.core.errors import IN_THE_SCORES, Finding, NotRun
from inferdiff.core.interfaces import Reference
from inferdiff.core.trace import Greedy, Trace


def as_merged(judge: Judge, prompts: Sequence[Sequence[int]], adapted: Sequence[bool]) -> None:
    subject = judge.subject
    assert subject.lora
    engine: Any = subject.bare_engine
    references = {True: subject.merged_reference, False: subject.reference}
    traces = engine.with_lora(subject.lora.folder.absolute(), prompts, adapted, Greedy(subject.inputs.new_tokens))
    for row, (trace, has) in enumerate(zip(traces, adapted, strict=True)):
        try:
            Comparison(_sides(subject, references[has]), judge.evidence).equal_up_to_rounding([trace])
        except Finding as finding:
            finding.reason = (
                f"Row {row + 1} of {len(traces)} asks for the {'adapter' if has else 'base'}. {finding.reason}"
            )
            if finding.kind in IN_THE_SCORES and _agrees(subject, references[not has], trace):
                finding.tags.add("wrong-adapter")
                finding.hint = f"Its scores are those of the model {'without' if has else 'with'} the adapter."
            elif finding.kind in IN_THE_SCORES and has:
                name_the_strength(judge, finding, trace)
            raise
    if all(_agrees(subject, references[not has], trace) for trace, has in zip(traces, adapted, strict=True)):
        raise NotRun("the adapter changes the scores by less than rounding does, so ignoring it would pass too")


def merged_comparison(judge: Judge) -> Comparison:
    """For the traces of requests that ask for the adapter."""
    return Comparison(_sides(judge.subject, judge.subject.merged_reference), judge.evidence)


def name_the_strength(judge: Judge, finding: Finding, trace: Trace) -> None:
    """If the wrong trace is that of the adapter at another strength, the finding says so."""
    subject = judge.subject
    if judge.evidence.time_limit.seconds_for_a_cause > 0:
        lora_strength.explain(finding, subject, trace, lambda reference: _agrees(subject, reference, trace))


def _sides(subject: Subject, reference: Reference) -> Sides:
    parts = {"recorder": subject.recorder, "text": subject.text, "inputs": subject.inputs}
    return cast(Sides, SimpleNamespace(reference=reference, **parts))


def _agrees(subject: Subject, reference: Reference, trace: Trace) -> bool:
    with contextlib.suppress(Finding, NotRun):
        Comparison(_sides(subject, reference), Evidence()).equal_up_to_rounding([trace])
        return True
    return False
