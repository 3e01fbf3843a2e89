"""Are a quantized model's weights the original's, up to what their bits explain?

A fault in packing or export is in the file, so the runtime and the dequantized reference agree on it. Here each matrix
is given the inputs that it gets in the original, and the error of its output is compared with the error that plain
round-to-nearest would be expected to cause at the same bits and group size.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

import torch

from inferdiff.checks.evidence import finite
from inferdiff.checks.subject import Judge, Subject
from inferdiff.core.errors import Finding
from inferdiff.core.words import plural
from inferdiff.engines.transformers.loading import isolated, load
from inferdiff.judge.calibration import FLOAT_TENSOR_ERROR, LAYER_LOSS
from inferdiff.models.artifact import Grid, StoredWeights

_TOKENS, _SCORED = 256, 32


def are_honest(judge: Judge) -> None:
    subject = judge.subject
    candidate, original = subject.candidate, subject.sources.require_original()
    if candidate.only_rounds:
        _are_rounded_to_nearest(judge)
        return
    model = load(original.folder, subject.target.device, "float32")
    stored = candidate.stored_weights(model)
    multiples = _multiples(model, stored, subject.inputs.prompt(min(_TOKENS, subject.inputs.longest)))
    ranked = sorted(multiples, key=lambda name: -multiples[name])
    worst, wrong = ranked[0], [name for name in ranked if not multiples[name] <= LAYER_LOSS]
    judge.evidence.cases = len(multiples)
    judge.evidence.multiples["layer"] = round(multiples[worst], 3)
    judge.evidence.details["layers"] = [
        {"name": stored.label(name), "multiple": finite(round(multiples[name], 2))} for name in ranked[:8]
    ]
    if wrong:
        what = "round-to-nearest at its bit width" if stored.grid(worst) else "storing it in 16 bits"
        finding = Finding(
            "packing",
            f"{stored.label(worst)} is off by {multiples[worst]:.3g} times what {what} costs; honest quantization "
            f"reaches up to {LAYER_LOSS:g}. {len(wrong)} of {plural(len(multiples), 'tensor')} are beyond that.",
        )
        finding.hint = "The fault is in the file, not in the runtime: in its packing, zero points, scales or order."
        finding.diagnosis["tensor"] = stored.label(worst)
        raise finding
    judge.evidence.agreed = (
        f"{plural(len(multiples), 'tensor')} lose at most {multiples[worst]:.2f} times what round-to-nearest does."
    )


def _are_rounded_to_nearest(judge: Judge) -> None:
    """In float32 its engine computes with the stored weights and rounds no activation."""
    own = judge.subject
    wide = Subject(replace(own.target, dtype="float32"), own.pairing, own.options, own.sources, own.prompts)
    try:
        tokens = wide.inputs.prompt(min(2 * _SCORED, wide.inputs.longest))
        Judge(wide, judge.evidence).equal_up_to_rounding([wide.engine.prefill(tokens, _SCORED, None)])
    except Finding as finding:
        finding.hint = "This ran in float32, against the original's rounded weights: suspect the converted files."
        finding.scene = None  # a call in another dtype than the result's
        raise
    finally:
        wide.close()


def _multiples(model: Any, stored: StoredWeights, tokens: list[int]) -> dict[str, float]:
    found: dict[str, float] = {}

    def measure(name: str, inputs: torch.Tensor | None) -> None:
        original = model.get_parameter(name).data
        error, grid = stored.values(name).to(original) - original, stored.grid(name)
        if grid is None:
            multiple = error.norm() / (FLOAT_TENSOR_ERROR * original.norm() + 1e-6)
        else:
            if type(model.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D":
                original, error = original.T, error.T
            power = torch.ones_like(original[0]) if inputs is None else inputs.square().sum(0)
            expected = (_steps(original, grid).square().sum(0) / 12 * power).sum().sqrt()
            multiple = (error if inputs is None else inputs @ error.T).norm() / (expected + 1e-12)
        found[name] = float(multiple.nan_to_num(torch.inf))

    with contextlib.ExitStack() as hooks, isolated(model):
        for owner, module in model.named_modules():
            if type(module).__name__ in ("Linear", "Conv1D"):
                hook = module.register_forward_pre_hook(
                    lambda _, x, name=f"{owner}.weight": measure(name, x[0].flatten(0, -2))
                )
                hooks.enter_context(hook)
        model(torch.tensor([tokens], device=model.device), use_cache=False)
    for name in {name for name, _ in model.named_parameters()} - found.keys():
        measure(name, None)
    return found


def _steps(weight: torch.Tensor, grid: Grid) -> torch.Tensor:
    """The distance between two levels, for each weight."""
    groups = torch.nn.functional.pad(weight, (0, -weight.shape[1] % grid.group)).unflatten(1, (-1, grid.group))
    span = 2 * groups.abs().amax(-1) if grid.symmetric else groups.amax(-1).clamp(min=0) - groups.amin(-1).clamp(max=0)
    steps: torch.Tensor = span / (2**grid.bits - 1)
    return steps.repeat_interleave(grid.group, dim=1)[:, : weight.shape[1]]
