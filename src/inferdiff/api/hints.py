"""The usual reasons why two ways of running a model differ before any kernel does."""

from __future__ import annotations

from typing import Any

import torch

from inferdiff.api.candidates import Function, core_of
from inferdiff.api.sides import Sides
from inferdiff.engines.transformers import hub_kernels


def likely_cause(pair: Sides, candidate: Any) -> str | None:
    if isinstance(pair.candidate, Function):
        if pair.dtype == "float32":
            return "It was judged as float32. If it is meant to compute in 16 bits, pass dtype."
        return None
    if not isinstance(candidate, torch.nn.Module):
        return None
    reference: Any = getattr(pair.reference, "model", None)
    core = core_of(candidate)
    buffers = dict(reference.named_buffers())
    for name, buffer in core.named_buffers():
        if "inv_freq" in name and name in buffers and buffer.element_size() < buffers[name].element_size():
            return (
                f"The candidate's rotary frequencies ({name}) are rounded to 16 bits, as model.to(dtype) and "
                "model.half() leave them. from_pretrained(dtype=...) keeps them in float32."
            )
    weights = dict(reference.named_parameters())
    differing = [name for name, weight in core.named_parameters() if name in weights and _differ(weight, weights[name])]
    if differing:
        return f"The two do not hold the same weights: {len(differing)} of {len(weights)} differ, first {differing[0]}."
    if kinds := hub_kernels.in_use(core):
        return (
            f"The candidate runs hub kernels for {', '.join(kinds)}, and the reference does not. "
            "from_pretrained(use_kernels=False) avoids them."
        )
    return None


def _differ(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return not (actual.is_meta or expected.is_meta or torch.equal(actual.detach().to(expected), expected))
