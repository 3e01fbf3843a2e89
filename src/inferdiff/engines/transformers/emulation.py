"""Round a plain pass the way that a precision profile says that the candidate rounds."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache, EncoderDecoderCache

from inferdiff.trace import Precision

_BLOCK = 32


def _rounded(values: torch.Tensor, dtype: str) -> torch.Tensor:
    if dtype != "int8":
        return values.to(getattr(torch, dtype)).to(values.dtype)
    blocks = []
    for block in values.float().split(_BLOCK, dim=-1):
        step = block.abs().amax(dim=-1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny) / 127
        blocks.append((block / step).round() * step)
    return torch.cat(blocks, dim=-1).to(values.dtype)


class _Products(TorchFunctionMode):
    """Rounds the input and the running sum of each product with a weight matrix."""

    def __init__(self, precision: Precision) -> None:
        super().__init__()
        self._precision = precision

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch._C._nn.linear:
            return self._linear(*args, **(kwargs or {}))
        if func is torch.addmm and not kwargs:  # GPT-2's layers
            return self._linear(args[1], args[2].T, args[0])
        return func(*args, **(kwargs or {}))

    def _linear(self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        values = _rounded(input, self._precision.activations)
        if self._precision.accumulation == "float32":
            return torch.nn.functional.linear(values, weight, bias)
        total = values.new_zeros(()) if bias is None else bias
        for part, columns in zip(values.split(_BLOCK, dim=-1), weight.split(_BLOCK, dim=-1), strict=True):
            total = _rounded(total + part @ columns.T, self._precision.accumulation)
        return total


class _RoundingCache(DynamicCache):
    """Stores nothing: it hands keys and values straight back, rounded as a cache of that dtype would."""

    def __init__(self, dtype: str, prompt_length: int) -> None:
        super().__init__()
        self._dtype = dtype
        self._prompt_length = prompt_length

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return self._stored(keys), self._stored(values)

    def _stored(self, states: torch.Tensor) -> torch.Tensor:
        if self._dtype != "float8":
            return _rounded(states, self._dtype)
        largest = torch.finfo(torch.float8_e4m3fn).max
        scale = states[..., : self._prompt_length, :].abs().amax().float() / largest
        scaled = (states.float() / scale).clamp(-largest, largest)
        return (_rounded(scaled, "float8_e4m3fn") * scale).to(states.dtype)


@contextlib.contextmanager
def emulating(model: Any, precision: Precision, prompt_length: int) -> Iterator[dict[str, Any]]:
    """Yields the extra arguments that the forward pass needs."""
    arguments: dict[str, Any] = {}
    if precision.cache != precision.weights:
        caches = [_RoundingCache(precision.cache, prompt_length) for _ in range(2)]
        arguments["cache"] = EncoderDecoderCache(*caches) if model.config.is_encoder_decoder else caches[0]
    plain_products = precision.activations == precision.weights and precision.accumulation == "float32"
    with contextlib.nullcontext() if plain_products else _Products(precision):
        yield arguments
