"""Are a quantized model's weights the original's, up to what their bits explain?

A fault in packing or export is in the file, so the runtime and the dequantized reference agree on it. Here each matrix
is given the inputs that it gets in the original, and the error of its output is compared with the error that plain
round-to-nearest would be expected to cause at the same bits and group size.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from inferdiff.checks.evidence import finite
from inferdiff.checks.quantization import rounding
from inferdiff.checks.subject import Judge, Subject
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.failures import out_of_memory, within_memory
from inferdiff.core.words import plural, some
from inferdiff.engines.transformers.loading import load
from inferdiff.judge.calibration import LAYER_LOSS
from inferdiff.models import memory
from inferdiff.models.artifact import StoredWeights
from inferdiff.reference.precise import without_optional_kernels

_TOKENS, _SCORED = 256, 32


class _Measured(NamedTuple):
    stored: StoredWeights
    multiples: dict[str, float]
    """The error of each tensor or layer, as a multiple of what rounding to nearest costs."""
    layers: list[str]
    """Those that are judged as a whole."""


def are_honest(judge: Judge) -> None:
    subject = judge.subject
    subject.sources.require_original()
    if subject.candidate.only_rounds:
        _are_rounded_to_nearest(judge)
        return
    stored, multiples, layers = _measure_where_it_fits(subject)
    if layers:
        judge.evidence.note(f"Scales were moved within {plural(len(layers), 'layer')}, so each is judged as a whole.")
    if stored.left_out:
        judge.evidence.note(
            f"The stored form of {plural(len(stored.left_out), 'unquantized tensor')} is not known, so only the "
            f"check of the runtime covers them: {some(sorted(stored.left_out), 2)}."
        )
    label = {name: name if name in layers else stored.label(name) for name in multiples}
    ranked = sorted(multiples, key=lambda name: -multiples[name])
    worst, wrong = ranked[0], [name for name in ranked if not multiples[name] <= LAYER_LOSS]
    judge.evidence.cases = len(multiples)
    judge.evidence.record(Aspect.WEIGHTS, Against.ORIGINAL, len(multiples))
    judge.evidence.multiples["layer"] = round(multiples[worst], 3)
    judge.evidence.details["layers"] = [
        {"name": label[name], "multiple": finite(round(multiples[name], 2))} for name in ranked[:8]
    ]
    if wrong:
        what = "round-to-nearest at its bit width" if worst in layers or stored.grid(worst) else "storing it in 16 bits"
        finding = Finding(
            "packing",
            f"{label[worst]} is off by {multiples[worst]:.3g} times what {what} costs; honest quantization "
            f"reaches up to {LAYER_LOSS:g}. {len(wrong)} of {plural(len(multiples), 'tensor')} are beyond that.",
        )
        finding.hint = "The fault is in the file, not in the runtime: in its packing, zero points, scales or order."
        finding.diagnosis["tensor"] = label[worst]
        raise finding
    judge.evidence.summary = (
        f"{plural(len(multiples), 'tensor')} lose at most {multiples[worst]:.2f} times what round-to-nearest does."
    )


def _measure_where_it_fits(subject: Subject) -> _Measured:
    """On the device if the original has room there in float32, and else on the CPU. No kernel is under test."""
    # This loads the engine and its reference. They come first, since the other checks need them.
    tokens = subject.inputs.prompt(min(_TOKENS, subject.inputs.longest))
    device, parameters = subject.target.device, subject.sources.require_original().parameters
    if device != "cpu" and not memory.too_large(parameters, device, "float32"):
        try:
            return _measure(subject, device, tokens)
        except NotRun as reason:
            if not out_of_memory(reason):
                raise
    if shortage := memory.too_large(parameters, "cpu", "float32"):
        raise NotRun(f"the original does not fit into memory: {shortage}")
    return _measure(subject, "cpu", tokens)


@within_memory("the original")
def _measure(subject: Subject, device: str, tokens: list[int]) -> _Measured:
    model = load(subject.sources.require_original().folder, device, "float32", experts_implementation="eager")
    stored = subject.candidate.stored_weights(model)
    with without_optional_kernels(model):
        return _Measured(stored, *rounding.multiples(model, stored, tokens))


def _are_rounded_to_nearest(judge: Judge) -> None:
    """In float32 its engine computes with the stored weights and rounds no activation."""
    own = judge.subject
    wide = Subject(replace(own.target, dtype="float32"), own.pairing, own.options, own.sources, own.prompts)
    try:
        tokens = wide.inputs.prompt(min(2 * _SCORED, wide.inputs.longest))
        in_float32 = Judge(wide, judge.evidence)
        in_float32.aspect = Aspect.FLOAT32_SCORES
        in_float32.equal_up_to_rounding([wide.engine.prefill(tokens, _SCORED, None)])
    except Finding as finding:
        finding.hint = "This ran in float32, against the original's rounded weights: suspect the converted files."
        finding.origin = None  # a call in another dtype than the result's
        raise
    finally:
        wide.close()
