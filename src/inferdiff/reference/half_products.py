"""Compute 16-bit linear layers with the CPU's float32 units.

torch multiplies 16-bit values exactly, sums in float32 and rounds once. So does this, in another order, and several
times as fast on a CPU without 16-bit arithmetic. It is for the reference alone: a candidate runs its own kernels.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_HALVES = (torch.float16, torch.bfloat16)
_WEIGHTS_AT_ONCE = 1 << 20
"""A slice that is widened stays in the processor's cache, and adds nothing to the memory that a model needs."""
_FEW_ROWS = 128
_SMALL = 100_000
"""With up to this many weights, the order of a product's factors makes no difference to its speed."""


def fast_half_products(model: Any) -> contextlib.AbstractContextManager[object]:
    return _ThroughFloat32() if model.device.type == "cpu" and model.dtype in _HALVES else contextlib.nullcontext()


class _ThroughFloat32(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch._C._nn.linear and not kwargs and _rounds_once(*args):
            return _linear(func, *args)
        return func(*args, **(kwargs or {}))


def _rounds_once(values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> bool:
    """Whether torch rounds this 16-bit product once. If the input is not contiguous, it also rounds before the bias."""
    fused = bias is None or (values.is_contiguous() and bias.dtype == weight.dtype and bias.shape == weight.shape[:1])
    return values.dtype in _HALVES and weight.dtype == values.dtype and weight.ndim == 2 and fused


def _linear(
    func: Callable[..., torch.Tensor], values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    wide = values.float()
    output = values.new_empty((*values.shape[:-1], len(weight)))
    step = max(1, _WEIGHTS_AT_ONCE // max(1, weight.shape[1]))
    for start in range(0, len(weight), step):
        rows = slice(start, start + step)
        wide_bias = None if bias is None else bias[rows].float()
        output[..., rows] = linear(func, wide, weight[rows].float(), wide_bias)
    return output


def linear(
    func: Callable[..., torch.Tensor], values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """A linear layer. For a few rows of float32 on a CPU, it is twice as fast with the weights as the left factor."""
    rows = values.numel() // max(1, values.shape[-1])
    if not (values.is_cpu and values.dtype == torch.float32 and 1 < rows <= _FEW_ROWS and weight.numel() > _SMALL):
        return func(values, weight, bias)
    product = (weight @ values.reshape(rows, -1).T).T.contiguous().view(*values.shape[:-1], -1)
    return product if bias is None else product.add_(bias)
