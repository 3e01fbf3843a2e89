"""Round a plain pass the way that a precision profile says that the candidate rounds."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode

from inferdiff.core.errors import NotRun
from inferdiff.core.trace import FLOAT_RANGES, INTEGERS, SCALED_FLOATS, Precision
from inferdiff.engines.transformers import releases
from inferdiff.engines.transformers.loading import has_attention
from inferdiff.reference.half_products import fast_half_products

_BLOCK = 32
"""A coarse accumulator is rounded after each block of this many products."""
_PRODUCTS_AT_ONCE = 1 << 19
_SOFTMAXES = (torch.nn.functional.softmax, torch.softmax, torch.Tensor.softmax)
_LIMIT = ContextVar("limit of the inputs", default=math.inf)
"""Where the inputs of the linear layer that is running are clipped. At zero, they are not rounded."""


def _rounded(values: torch.Tensor, dtype: str, limit: float = math.inf) -> torch.Tensor:
    """The values rounded to a format, in their own dtype.

    ``limit`` is where a stored scale clips. Such a scale also sets the step, where the format has no blocks.
    """
    if dtype in INTEGERS:
        most, span = INTEGERS[dtype]
        if span == "fixed":
            return (values * most).round() / most
        return _rounded_with_scales(values, span, limit, most)
    if dtype in SCALED_FLOATS:
        mantissa, span = SCALED_FLOATS[dtype]
        return _rounded_with_scales(values, span, limit, FLOAT_RANGES[mantissa][1], mantissa)
    return values.to(getattr(torch, dtype)).to(values.dtype)


def _rounded_with_scales(
    values: torch.Tensor, span: int | str, limit: float, most: float, mantissa: int = 0
) -> torch.Tensor:
    """Round each ``span`` of values with a scale that maps its largest to ``most``. Integers have no mantissa."""
    width = values.numel() if span == "tensor" else values.shape[-1]
    rows = values.float().reshape(-1, width).clamp(-limit, limit)
    size = span if isinstance(span, int) else width
    blocks = torch.nn.functional.pad(rows, (0, -width % size)).unflatten(-1, (-1, size))
    largest = blocks.abs().amax(dim=-1, keepdim=True)
    step = largest.clamp(min=torch.finfo(torch.float32).tiny * most) / most
    if limit < math.inf and not isinstance(span, int):
        step = torch.full_like(step, limit / most)
    if mantissa:
        least_normal = FLOAT_RANGES[mantissa][0]
        exponent = (blocks / step).abs().clamp(min=least_normal).log2().floor()
        step = step * (exponent - mantissa).exp2()
    rounded: torch.Tensor = ((blocks / step).round() * step).flatten(1)
    return rounded[:, :width].reshape(values.shape).to(values.dtype)


class _Products(TorchFunctionMode):
    """Rounds the inputs and running sums of the products with weight matrices, and of those inside attention."""

    def __init__(self, precision: Precision) -> None:
        super().__init__()
        self._precision = precision
        self._after_softmax = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch._C._nn.linear:
            return self._linear(*args, **(kwargs or {}))
        if func is torch.addmm and not kwargs:  # GPT-2's layers
            return self._linear(args[1], args[2].T, args[0])
        if func in (torch.matmul, torch.Tensor.matmul) and args[0].ndim == 4:
            if self._after_softmax:
                self._after_softmax = False
                return self._weighted_values(*args)
            return func(_rounded(args[0], self._precision.queries), args[1])
        if func in _SOFTMAXES:
            self._after_softmax = args[0].ndim == 4
        return func(*args, **(kwargs or {}))

    def _weighted_values(self, weights: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        dtype = self._precision.attention_sum
        if dtype == "float32":
            return _rounded(weights, self._precision.attention_weights) @ values
        # As flash attention does it: key by key, with weights whose largest is one, and the division at the end.
        largest = weights.amax(dim=-1, keepdim=True)
        weights = weights / largest
        total = weights.new_zeros((*weights.shape[:-1], values.shape[-1]))
        first_queries = (weights > 0).flatten(0, 1).any(dim=0).int().argmax(dim=0).tolist()
        for key, first in enumerate(first_queries):
            added = torch.addcmul(total[:, :, first:], weights[:, :, first:, key, None], values[:, :, key, None])
            total[:, :, first:] = added.to(getattr(torch, dtype))
        return total * largest

    def _linear(self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        limit = _LIMIT.get()
        values = _rounded(input, self._precision.activations, limit) if limit else input
        if self._precision.matrices != "float32":
            weight = _rounded(weight, self._precision.matrices)
        if self._precision.accumulation == "float32":
            return torch.nn.functional.linear(values, weight, bias)
        total = values.new_zeros(()) if bias is None else bias
        accumulator = getattr(torch, self._precision.accumulation)
        for product in _products_of_blocks(values, weight):
            total = (total + product).to(accumulator)
        return total.to(values.dtype)


def _products_of_blocks(values: torch.Tensor, weight: torch.Tensor) -> Iterable[torch.Tensor]:
    """What each block of columns adds to a linear layer's output. For a few rows, one call makes them all."""
    blocks, rest = divmod(values.shape[-1], _BLOCK)
    if rest or not values.numel() or values.numel() // _BLOCK * len(weight) > _PRODUCTS_AT_ONCE:
        pairs = zip(values.split(_BLOCK, dim=-1), weight.split(_BLOCK, dim=-1), strict=True)
        return (part @ columns.T for part, columns in pairs)
    parts = values.reshape(-1, blocks, _BLOCK).transpose(0, 1)
    products = torch.bmm(parts, weight.unflatten(-1, (blocks, _BLOCK)).permute(1, 2, 0))
    return products.view(blocks, *values.shape[:-1], -1).unbind()


class _RoundingCache(transformers.DynamicCache):
    """Stores nothing: it hands keys and values straight back, rounded as a cache of that dtype would."""

    is_used = False

    def __init__(self, dtype: str, prompt_length: int) -> None:
        super().__init__()
        self._dtype = dtype
        self._prompt_length = prompt_length

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        self.is_used = True
        return self._stored(keys), self._stored(values)

    def _stored(self, states: torch.Tensor) -> torch.Tensor:
        if self._dtype != "float8":
            return _rounded(states, self._dtype)
        largest = torch.finfo(torch.float8_e4m3fn).max
        scale = states[..., : self._prompt_length, :].abs().amax().float() / largest
        scaled = (states.float() / scale).clamp(-largest, largest)
        return (_rounded(scaled, "float8_e4m3fn") * scale).to(states.dtype)


@contextlib.contextmanager
def hooked(model: Any, precision: Precision, limits: Mapping[str, float] | None) -> Iterator[None]:
    """The hooks that a model needs for any number of passes under ``emulating``.

    ``limits`` are an artifact's ``input_limits``.
    """
    with contextlib.ExitStack() as hooks:
        if limits:
            _pass_limits_on(model, limits, hooks)
        if precision.gelu != "float32":
            _round_gelus(model, precision.gelu, hooks)
        yield


@contextlib.contextmanager
def emulating(model: Any, precision: Precision, prompt_length: int) -> Iterator[dict[str, Any]]:
    """Round one pass of a ``hooked`` model as ``precision`` says. It yields the extra arguments that the pass needs."""
    arguments: dict[str, Any] = {}
    caches: list[_RoundingCache] = []
    if precision.cache != precision.weights:
        caches = [_RoundingCache(precision.cache, prompt_length) for _ in range(2)]
        cache = transformers.EncoderDecoderCache(*caches) if model.config.is_encoder_decoder else caches[0]
        arguments = releases.cache_argument(model, cache)
    with contextlib.ExitStack() as stack:
        stack.enter_context(fast_half_products(model))
        without_cache_and_gelu = replace(precision, cache=precision.weights, gelu="float32")
        if without_cache_and_gelu != Precision.plain(precision.weights):
            stack.enter_context(_Products(precision))
        yield arguments
    if caches and precision.cache == "float8" and not caches[0].is_used and has_attention(model):
        raise NotRun(f"this model's plain pass takes no cache, so the floor cannot round one to {precision.cache}")


def _pass_limits_on(model: Any, limits: Mapping[str, float], hooks: contextlib.ExitStack) -> None:
    """Have each linear layer set its limit for as long as it runs."""

    def set_limit(limit: float, *_: object) -> None:
        _LIMIT.set(limit)

    for name, module in model.named_modules():
        if name in limits and type(module).__name__ in ("Linear", "Conv1D"):
            hooks.enter_context(module.register_forward_pre_hook(functools.partial(set_limit, limits[name])))
            hooks.enter_context(module.register_forward_hook(functools.partial(set_limit, math.inf), always_call=True))


def _round_gelus(model: Any, dtype: str, hooks: contextlib.ExitStack) -> None:
    for module in model.modules():
        if "gelu" in type(module).__name__.lower():
            hooks.enter_context(module.register_forward_pre_hook(lambda _, inputs: _rounded(inputs[0], dtype)))
            hooks.enter_context(module.register_forward_hook(lambda _, inputs, output: _rounded(output, dtype)))
