"""Make a model really compute in higher precision.

Converting the weights is not enough. Models cast to float32 inside RoPE, norms and softmax, and compute their rotary
frequencies in float32; a "float64" model like that is as far from the truth as the candidate at long positions.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from inferdiff.core.errors import NotRun
from inferdiff.engines.transformers.loading import twin
from inferdiff.reference import half_products

_CASTS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)
_LOOKUPS = (torch.Tensor.__getitem__, torch.nn.functional.embedding)
_DIVISIONS = frozenset(
    getattr(owner, name)
    for owner in (torch, torch.Tensor)
    for name in ("div", "div_", "divide", "divide_", "true_divide", "true_divide_", "__truediv__", "__itruediv__")
    if hasattr(owner, name)
)
_PLAIN = frozenset({int, float, bool, type(None)})


class _Promotion(TorchFunctionMode):
    """Replaces each floating-point dtype, and widens each narrower tensor, as an operation receives it."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def _widen(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, torch.Tensor):
            dtype = value.dtype  # this runs for each argument of each operation, and even an idle `to` is slow
            return value if dtype is self._dtype or not dtype.is_floating_point else value.to(self._dtype)
        if isinstance(value, torch.dtype):
            if value.is_floating_point and value.itemsize == 1:
                raise NotRun("the model itself rounds to 8-bit floats, so no pass in higher precision is its truth")
            return self._dtype if value.is_floating_point else value
        if type(value) in (list, tuple):
            return type(value)(map(self._widen, value))
        return value

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _CASTS:
            return args[0].to(self._dtype)
        if func in _LOOKUPS or func.__name__ == "__get__":  # widen the part, not the whole table
            return self._widen(func(*args, **(kwargs or {})))
        wide = {name: self._widen(value) for name, value in kwargs.items()} if kwargs else {}
        if func in _DIVISIONS and len(args) == 2:
            dividend, divisor = args
            args = dividend, self._divisor(dividend, divisor, rounds=bool(wide.get("rounding_mode")))
        if func is torch._C._nn.linear and not wide:
            return half_products.linear(func, *map(self._widen, args))
        return func(*map(self._widen, args), **wide)

    def _divisor(self, dividend: Any, divisor: Any, *, rounds: bool) -> Any:
        """The divisor as a tensor on the dividend's device.

        CUDA multiplies by the reciprocal of a scalar on the host, and really divides only by a tensor of its own.
        The product can fall just short of a whole number, which moves T5's relative positions into another bucket.
        """
        if not isinstance(dividend, torch.Tensor) or (rounds and not dividend.is_floating_point()):
            return divisor
        if isinstance(divisor, torch.Tensor):
            return divisor.to(dividend.device)
        if isinstance(divisor, int | float):
            return torch.full((), divisor, dtype=self._dtype, device=dividend.device)
        return divisor


def wide_dtype(dtype: str) -> torch.dtype:
    """The dtype of the truth for a model that runs in ``dtype``."""
    return torch.float64 if dtype == "float32" else torch.float32


@contextlib.contextmanager
def promoted(dtype: torch.dtype) -> Iterator[None]:
    """Within, every floating-point operation of torch runs in ``dtype``."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with _Promotion(dtype):
            yield
    finally:
        torch.set_default_dtype(default)


def precise_twin(model: Any, dtype: torch.dtype, *, resident: bool) -> Any:
    """A copy to run under ``promoted(dtype)``.

    A ``resident`` copy holds wide weights of its own. Otherwise it shares the model's, and each is widened while an
    operation uses it: slower, with the same result, in almost no memory.
    """
    truth = twin(model)
    for module in truth.modules():
        recomputed = _recomputed_buffers(module, dtype)
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_floating_point():
                setattr(module, name, _most_precise(buffer.to(dtype), recomputed.get(name)))
    if resident:
        for parameter in truth.parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)
    return truth


def _most_precise(widened: torch.Tensor, recomputed: torch.Tensor | None) -> torch.Tensor:
    """The recomputed buffer, if it is the model's own but for rounding. Otherwise the model's own, widened."""
    if recomputed is None or recomputed.shape != widened.shape:
        return widened
    recomputed = recomputed.to(widened)
    return recomputed if torch.allclose(recomputed, widened, rtol=1e-5, atol=0) else widened


def _recomputed_buffers(module: Any, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """The rotary frequencies of a module that computes them from the config alone."""
    if not any("inv_freq" in name for name in module._buffers) or not hasattr(module, "config"):
        return {}
    try:
        with promoted(dtype):
            return dict(type(module)(module.config).named_buffers())
    except TypeError:  # it needs more than the config
        return {}


@contextlib.contextmanager
def without_optional_kernels(model: Any) -> Iterator[None]:
    """Use transformers' plain functions where it would prefer a hub kernel, or a package such as ``mamba_ssm``."""
    source = vars(sys.modules[type(model).__module__])
    plain: dict[str, Any] = {}
    for name, value in source.items():
        if function := _plain_function(value):
            plain[name] = function
    if source.get("rwkv_cuda_kernel"):  # RWKV fetches its own, for all models of the process
        plain["rwkv_cuda_kernel"] = None
    with mock.patch.dict(source, plain) if plain else contextlib.nullcontext():
        yield


def _plain_function(value: Any) -> Callable[..., Any] | None:
    """The function within the wrappers that choose a kernel for it, if ``value`` is such a wrapper."""
    is_a_hub_wrapper = isinstance(value, torch.nn.Module)
    function = type(value).forward if is_a_hub_wrapper else value
    if not inspect.isfunction(function) or function.__closure__ is None:
        return None
    enclosed = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
    if "torch_function" in enclosed:
        plain: Callable[..., Any] = enclosed["torch_function"].cell_contents
        return plain
    if "func" not in enclosed:
        return None
    wrapped: Callable[..., Any] = enclosed["func"].cell_contents
    return _plain_function(wrapped) or (wrapped if is_a_hub_wrapper else None)
