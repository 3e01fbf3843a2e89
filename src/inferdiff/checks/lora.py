"""An engine with a LoRA adapter, against a reference that has the adapter merged into its weights."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from inferdiff.checks import lora_strength
from inferdiff.checks.comparison import Comparison
from inferdiff.checks.evidence import Evidence
from inferdiff.checks.judge import Judge
from inferdiff.checks.promises import promise_of
from inferdiff.core.calls import GenerateWithLora
from inferdiff.core.deferral import Asking
from inferdiff.core.errors import IN_THE_SCORES, Finding, NotRun
from inferdiff.core.interfaces import Reference, is_streamed
from inferdiff.core.recorder import Recorder
from inferdiff.core.trace import Greedy, Trace
from inferdiff.inputs.tokens import Inputs
from inferdiff.models.text import Text


def as_merged(judge: Judge, prompts: Sequence[Sequence[int]], adapted: Sequence[bool]) -> None:
    """Generate in one batch, with the adapter for the ``adapted`` prompts, and judge each row."""
    subject = judge.subject
    assert subject.lora
    _ = subject.merged_reference  # merging refuses an adapter that does not fit, which would crash the engine
    settings = Greedy(subject.inputs.new_tokens)
    call = GenerateWithLora.of(subject.lora.folder.absolute(), prompts, tuple(adapted), settings)
    _rows_score_as_their_models(judge, call, subject.recorder.run(call))


@promise_of(GenerateWithLora)
def _rows_score_as_their_models(judge: Judge, call: GenerateWithLora, traces: Sequence[Trace]) -> None:
    """A row that asks for the adapter scores as the merged weights do, and any other as the base does."""
    subject = judge.subject
    references = {True: subject.merged_reference, False: subject.reference}
    rows = list(zip(traces, call.adapted, strict=True))
    for number, (trace, is_adapted) in enumerate(rows, start=1):
        try:
            _comparison(judge, references[is_adapted], judge.evidence).equal_up_to_rounding([trace])
        except Finding as finding:
            asked_for = "adapter" if is_adapted else "base"
            finding.reason = f"Row {number} of {len(rows)} asks for the {asked_for}. {finding.reason}"
            if is_adapted and finding.origin:  # a diagnosis would rescore the trace with the base model
                finding.origin = replace(finding.origin, trace=None)
            if finding.kind in IN_THE_SCORES and _agrees(judge, references[not is_adapted], trace):
                finding.tags.add("wrong-adapter")
                finding.hint = f"Its scores are those of the model {'without' if is_adapted else 'with'} the adapter."
            elif finding.kind in IN_THE_SCORES and is_adapted:
                name_the_strength(judge, finding, trace)
            raise
    if all(_agrees(judge, references[not is_adapted], trace) for trace, is_adapted in rows):
        raise NotRun("the adapter changes the scores by less than rounding does, so ignoring it would pass too")


def merged_comparison(judge: Judge) -> Comparison:
    """The comparison for traces of requests that ask for the adapter."""
    return _comparison(judge, judge.subject.merged_reference, judge.evidence)


def name_the_strength(judge: Judge, finding: Finding, trace: Trace) -> None:
    """If the wrong trace is that of the adapter at another strength, the finding says so."""
    subject = judge.subject
    adapter = subject.lora
    assert adapter
    if judge.evidence.time_limit.seconds_for_a_cause <= 0:
        return

    if is_streamed(subject.merged_reference) and subject.options.diagnose is None:
        judge.evidence.note("Other strengths of the adapter were not tried, as each takes a sweep: see --diagnose.")
        return

    def agrees(reference: Reference) -> bool:
        return _agrees(judge, reference, trace)

    def search() -> lora_strength.Scaled | None:
        known = {0.0: subject.reference, 1.0: subject.merged_reference}
        return lora_strength.search(adapter, trace, known, subject.load_reference, agrees)

    with contextlib.suppress(NotRun), subject.deferral.switched(Asking.AT_ONCE):
        scaled = subject.memo.get("strength of the adapter", search)  # one search serves all findings
        if scaled and agrees(scaled.reference):
            lora_strength.explain(finding, adapter, scaled.strength)


@dataclass(frozen=True)
class _Sides:
    recorder: Recorder
    reference: Reference
    text: Text
    inputs: Inputs


def _comparison(judge: Judge, reference: Reference, evidence: Evidence) -> Comparison:
    """A comparison of the judge's engine with another reference."""
    sides = judge.sides
    return Comparison(_Sides(sides.recorder, reference, sides.text, sides.inputs), evidence)


def _agrees(judge: Judge, reference: Reference, trace: Trace) -> bool:
    """Whether the trace passes against this reference. The comparison leaves no record."""
    try:
        _comparison(judge, reference, Evidence()).equal_up_to_rounding([trace])
    except (Finding, NotRun):
        return False
    return True
