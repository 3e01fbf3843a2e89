"""Are a quantized model's weights the original's, up to what their bits explain?

A fault in packing or export is in the file, so the runtime and the dequantized reference agree on it. Here each matrix
is given the inputs that it gets in the original, and the error of its output is compared with the error that plain
round-to-nearest would be expected to cause at the same bits and group size.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import gguf
import torch

from inferdiff.checks.evidence import finite
from inferdiff.checks.subject import Judge, Subject
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.words import plural
from inferdiff.engines.transformers.loading import isolated, load
from inferdiff.judge.calibration import FLOAT_TENSOR_ERROR, LAYER_LOSS
from inferdiff.models import unpacking
from inferdiff.models.files import ModelFiles
from inferdiff.models.gguf import restore
from inferdiff.models.gguf.file import GgufFile
from inferdiff.models.packed import Packed

_TOKENS, _SCORED = 256, 32
_FOLDED_NORMS = {
    "q_proj": "input",
    "k_proj": "input",
    "v_proj": "input",
    "gate_proj": "post_attention",
    "up_proj": "post_attention",
}
_FOLDED_INTO = {"o_proj": "v_proj", "down_proj": "up_proj"}


@dataclass(frozen=True)
class _Grid:
    bits: int
    group: int
    symmetric: bool


@dataclass(frozen=True)
class _Stored:
    values: Callable[[str], torch.Tensor]
    grid: Callable[[str], _Grid | None]
    label: Callable[[str], str] = str


def are_honest(judge: Judge) -> None:
    subject = judge.subject
    candidate, original = subject.candidate, subject.sources.require_original()
    if not isinstance(candidate, GgufFile | ModelFiles):
        _are_rounded_to_nearest(judge)
        return
    model = load(original.folder, subject.target.device, "float32")
    if isinstance(candidate, GgufFile):
        stored = _in_gguf(model, candidate)
    else:
        assert candidate.packed
        stored = _in_packed(model, candidate.packed)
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
    """CTranslate2 does nothing else, and in float32 it computes with the stored weights and rounds no activation."""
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


def _multiples(model: Any, stored: _Stored, tokens: list[int]) -> dict[str, float]:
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


def _steps(weight: torch.Tensor, grid: _Grid) -> torch.Tensor:
    """The distance between two levels, for each weight."""
    groups = torch.nn.functional.pad(weight, (0, -weight.shape[1] % grid.group)).unflatten(1, (-1, grid.group))
    span = 2 * groups.abs().amax(-1) if grid.symmetric else groups.amax(-1).clamp(min=0) - groups.amin(-1).clamp(max=0)
    steps: torch.Tensor = span / (2**grid.bits - 1)
    return steps.repeat_interleave(grid.group, dim=1)[:, : weight.shape[1]]


def _in_gguf(model: Any, file: GgufFile) -> _Stored:
    places = {
        name: (place, shape)
        for name, place, shape in restore.placed(model.config, file, "it cannot read this file's weights")
    }

    def grid(name: str) -> _Grid | None:
        kind = file.tensors[places[name][0].name].tensor_type
        if gguf.GGML_QUANT_SIZES[kind][0] == 1:
            return None
        if not (bits := re.match(r"I?Q(\d)", kind.name)):
            raise NotRun(f"inferdiff does not know what {kind.name} should cost")
        return _Grid(int(bits[1]), 32, symmetric=True)

    return _Stored(
        lambda name: torch.from_numpy(restore.values_of(file, *places[name])), grid, lambda name: places[name][0].name
    )


def _in_packed(model: Any, packed: Packed) -> _Stored:
    def values(name: str) -> torch.Tensor:
        return torch.from_numpy(unpacking.value_in(model, packed, name))

    def grid(name: str) -> _Grid | None:
        return _Grid(packed.bits, group, packed.symmetric) if (group := packed.group(name)) else None

    return _Stored(_without_folded_scales(model, values) if packed.method == "awq" else values, grid)


def _without_folded_scales(model: Any, values: Callable[[str], torch.Tensor]) -> Callable[[str], torch.Tensor]:
    """AWQ multiplies a matrix's columns by scales, and divides the norm or the rows that feed them by the same."""
    if model.config.model_type not in ("llama", "mistral", "qwen2", "qwen3"):
        raise NotRun(f"inferdiff does not know where AWQ folds its scales in a {model.config.model_type} model")

    def original(name: str) -> torch.Tensor:
        weight: torch.Tensor = model.get_parameter(name).data.cpu()
        return weight

    def fitted(owner: str) -> torch.Tensor:
        true = original(f"{owner}.weight")
        return (values(f"{owner}.weight") * true).sum(0) / true.square().sum(0).clamp(min=1e-30)

    def undone(name: str) -> torch.Tensor:
        owner, _, part = name.rpartition(".")
        block, _, kind = owner.rpartition(".")
        if kind.endswith("_layernorm"):  # it is checked through the matrices that it feeds
            return original(name)
        result = values(name)
        if part == "weight" and kind in _FOLDED_NORMS:
            norm = f"{block.rpartition('.')[0]}.{_FOLDED_NORMS[kind]}_layernorm.weight"
            result = result * (values(norm) / original(norm)).nan_to_num(1, 1, 1)
        if part == "weight" and kind in _FOLDED_INTO:
            result = result / fitted(owner).clamp(min=1e-6)
        if fed := next((later for later, feeder in _FOLDED_INTO.items() if feeder == kind), None):
            scales = fitted(f"{block}.{fed}")
            if len(scales) != len(result):  # several heads read one head of values
                scales = scales.view(model.config.num_key_value_heads, len(scales) // len(result), -1).mean(1).flatten()
            result = (result.T * scales).T if part == "weight" else result * scales
        return result

    return undone
