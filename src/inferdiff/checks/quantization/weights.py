"""Are a quantized model's weights the original's, up to what their bits explain?

A fault in packing or export is in the file, so the runtime and the dequantized reference agree on it. Here each matrix
is given the inputs that it gets in the original, and the error of its output is compared with the error that plain
round-to-nearest would be expected to cause at the same bits and group size.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from inferdiff.checks.evidence import Evidence, finite
from inferdiff.checks.judge import Judge
from inferdiff.checks.subject import Subject
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.failures import out_of_memory
from inferdiff.core.words import plural, some
from inferdiff.judge.calibration import LAYER_LOSS
from inferdiff.models import memory

if TYPE_CHECKING:
    from inferdiff.models.files import ModelFiles
    from inferdiff.reference.weight_errors import WeightErrors

_TOKENS = 256
_SCORED_IN_FLOAT32 = 32
_LISTED = 8
"""How many of the worst tensors a result keeps."""


def are_honest(subject: Subject, evidence: Evidence) -> None:
    """Raises a finding if the candidate's weights are further from the original's than their bits explain."""
    original = subject.sources.require_original_weights()
    if subject.candidate.only_rounds:
        _are_rounded_to_nearest(subject, evidence)
        return
    # This loads the engine and its reference. They come first, since the other checks need them.
    tokens = subject.inputs.prompt(min(_TOKENS, subject.inputs.longest))
    errors = _measure_where_it_fits(original, subject, tokens)
    _lose_only_their_bits(errors, evidence)


def _lose_only_their_bits(errors: WeightErrors, evidence: Evidence) -> None:
    stored, multiples, layers = errors
    if layers:
        evidence.note(f"Scales were moved within {plural(len(layers), 'layer')}, so each is judged as a whole.")
    if stored.left_out:
        evidence.note(
            f"The stored form of {plural(len(stored.left_out), 'unquantized tensor')} is not known, so only the "
            f"check of the runtime covers them: {some(sorted(stored.left_out), 2)}."
        )
    labels = {name: name if name in layers else stored.label(name) for name in multiples}
    ranked = sorted(multiples, key=lambda name: -multiples[name])
    worst = ranked[0]
    evidence.cases = len(multiples)
    evidence.record(Aspect.WEIGHTS, Against.ORIGINAL, len(multiples))
    evidence.multiples["layer"] = round(multiples[worst], 3)
    evidence.details["layers"] = [
        {"name": labels[name], "multiple": finite(round(multiples[name], 2))} for name in ranked[:_LISTED]
    ]
    tensors = plural(len(multiples), "tensor")
    if wrong := [name for name in ranked if not multiples[name] <= LAYER_LOSS]:  # NaN is wrong too
        what = "round-to-nearest at its bit width" if worst in layers or stored.grid(worst) else "storing it in 16 bits"
        finding = Finding(
            "packing",
            f"{labels[worst]} is off by {multiples[worst]:.3g} times what {what} costs; honest quantization "
            f"reaches up to {LAYER_LOSS:g}. {len(wrong)} of {tensors} are beyond that.",
        )
        finding.hint = "The fault is in the file, not in the runtime: in its packing, zero points, scales or order."
        finding.diagnosis["tensor"] = labels[worst]
        raise finding
    evidence.summary = f"{tensors} lose at most {multiples[worst]:.2f} times what round-to-nearest does."


def _measure_where_it_fits(files: ModelFiles, subject: Subject, tokens: list[int]) -> WeightErrors:
    """Measure on the device if a layer has room there in float32, and else on the CPU. No kernel is under test."""
    from inferdiff.models.checkpoint_source import checkpoint_source  # late: these import torch
    from inferdiff.reference.layout import CapTooSmall
    from inferdiff.reference.weight_errors import measure_weights

    original = checkpoint_source(files.folder)
    original.check()
    stored = subject.candidate.stored_weights(original)

    def measure_on(device: str) -> WeightErrors:
        room = memory.room_for_reference(files.parameters, device, "float32", subject.options.memory)
        return measure_weights(original, stored, device, room, tokens)

    if subject.target.device != "cpu":
        try:
            return measure_on(subject.target.device)
        except NotRun as reason:
            if not (isinstance(reason, CapTooSmall) or out_of_memory(reason)):
                raise
    try:
        return measure_on("cpu")
    except CapTooSmall as shortage:
        raise NotRun(f"the original does not fit into memory in float32: {shortage}") from None


def _are_rounded_to_nearest(subject: Subject, evidence: Evidence) -> None:
    """Run the candidate in float32, where its engine computes with the stored weights and rounds no activation."""
    target = replace(subject.target, dtype="float32")
    in_float32 = Subject(target, subject.pairing, subject.options, subject.sources, subject.prompts)
    try:
        tokens = in_float32.inputs.prompt(min(2 * _SCORED_IN_FLOAT32, in_float32.inputs.longest))
        judge = Judge(in_float32, evidence)
        judge.aspect = Aspect.FLOAT32_SCORES
        judge.equal_up_to_rounding([in_float32.engine.prefill(tokens, _SCORED_IN_FLOAT32, None)])
    except Finding as finding:
        finding.hint = "This ran in float32, against the original's rounded weights: suspect the converted files."
        finding.origin = None  # a call in another dtype than the result's
        raise
    finally:
        in_float32.close()
