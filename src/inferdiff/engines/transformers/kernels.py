"""Select an attention kernel, and prove that it ran."""

from __future__ import annotations

import contextlib
import importlib.util
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import modeling_utils

from inferdiff.engines.transformers import releases
from inferdiff.errors import NotRun, first_line

_SDPA = {
    "flash": (SDPBackend.FLASH_ATTENTION, "_scaled_dot_product_flash_attention", "can_use_flash_attention"),
    "efficient": (
        SDPBackend.EFFICIENT_ATTENTION,
        "_scaled_dot_product_efficient_attention",
        "can_use_efficient_attention",
    ),
    "cudnn": (SDPBackend.CUDNN_ATTENTION, "_scaled_dot_product_cudnn_attention", "can_use_cudnn_attention"),
}
"""For each of torch's kernels: its backend, the operator that proves it, and the function that knows its limits."""

_IMPLEMENTATIONS = {"eager": "eager", "flex": "flex_attention", "flash_attn": "flash_attention_2"}
_compiled_for: weakref.WeakSet[Any] = weakref.WeakSet()


def unavailable(kernel: str, device: str, dtype: str | None = None) -> str | None:
    """Why a kernel cannot run here, if that is known without a model."""
    if device == "cpu" and kernel not in ("eager", "flash", "flex"):
        return "this attention kernel needs a CUDA device"
    if kernel == "flash_attn" and importlib.util.find_spec("flash_attn") is None:
        return "the flash-attn package is not installed: pip install flash-attn --no-build-isolation"
    if device != "cpu" and dtype == "float32" and kernel in ("flash", "cudnn", "flash_attn"):
        return "on CUDA this attention kernel takes only 16-bit dtypes"
    return None


@contextlib.contextmanager
def running(model: Any, kernel: str | None, dtype: str) -> Iterator[set[str]]:
    """Run the body on a kernel. The set receives the operators that were seen; ``NotRun`` if there were none."""
    original = model.config._attn_implementation
    if kernel is None:
        yield {f"{original} attention"}
        return
    if reason := unavailable(kernel, model.device.type, dtype):
        raise NotRun(reason)
    implementation = _IMPLEMENTATIONS.get(kernel, "sdpa")
    proof: set[str] = set()
    try:
        try:
            releases.set_attention(model, implementation)
        except (ValueError, ImportError) as error:
            raise NotRun(f"transformers refuses {implementation} here: {first_line(error).split('. ')[0]}") from error
        if kernel == "eager":
            proof |= {"eager attention"} if model.config._attn_implementation == "eager" else set()
            yield proof
        elif kernel in _SDPA:
            with sdpa_kernel(_SDPA[kernel][0]), _SdpaWitness(kernel, proof):
                yield proof
        else:
            if kernel == "flex" and model not in _compiled_for:
                torch.compiler.reset()  # what torch gave up compiling for another model, it would not try for this one
                _compiled_for.add(model)
            witness = _witness_flex if kernel == "flex" else _witness_package
            with witness(proof):
                yield proof
    finally:
        releases.set_attention(model, original)
    if not proof:
        raise NotRun(f"the {kernel} kernel never ran: the model took another attention path")


class _Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(func.name())
        return func(*args, **(kwargs or {}))


def _prove(kernel: str, operator: str, proof: set[str], call: Callable[[], Any]) -> Any:
    with _Operators() as seen:
        result = call()
    if not (ran := {name for name in seen.names if operator in name}):
        raise NotRun(f"attention fell back from the {kernel} kernel to another one")
    proof |= ran
    return result


class _SdpaWitness(TorchFunctionMode):
    """Sees every call of torch's fused attention, and the operator that it is dispatched to."""

    def __init__(self, kernel: str, proof: set[str]) -> None:
        super().__init__()
        self._kernel = kernel
        self._proof = proof

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not torch._C._nn.scaled_dot_product_attention:
            return func(*args, **kwargs)
        self._ask_first(*args, **kwargs)
        return _prove(self._kernel, _SDPA[self._kernel][1], self._proof, lambda: func(*args, **kwargs))

    def _ask_first(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> None:
        if not query.is_cuda:
            return
        call = torch.backends.cuda.SDPAParams(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
        if not getattr(torch.backends.cuda, _SDPA[self._kernel][2])(call):
            what = "a mask (padding, a window or a position bias)" if attn_mask is not None else "these shapes"
            raise NotRun(f"torch says that its {self._kernel} kernel does not take this call, which has {what}")


@contextlib.contextmanager
def _replacing(implementation: str, wrap: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    attend = modeling_utils.ALL_ATTENTION_FUNCTIONS[implementation]

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrap(lambda: attend(*args, **kwargs))

    with mock.patch.dict(releases.attention_overrides(), {implementation: wrapped}):
        yield


def _witness_package(proof: set[str]) -> contextlib.AbstractContextManager[None]:
    return _replacing("flash_attention_2", lambda call: _prove("flash_attn", "flash_attn", proof, call))


@contextlib.contextmanager
def _witness_flex(proof: set[str]) -> Iterator[None]:
    """Flex attention is a kernel only when compiled. Uncompiled, it multiplies matrices as eager attention does."""

    def prove(call: Callable[[], Any]) -> Any:
        call()  # compiles, which would flood the profiler
        with torch.autograd.profiler_legacy.profile() as profile:
            result = call()
        names = {event.name for event in profile.function_events or ()}
        if not any("Compiled" in name for name in names) or any("softmax" in name for name in names):
            raise NotRun("flex attention ran uncompiled, so its kernel never ran")
        proof.add("compiled flex_attention")
        return result

    # torch would fall back without a word past its limit on recompiling, and on any error once Outlines has run.
    with torch._dynamo.config.patch(recompile_limit=256, suppress_errors=False), _replacing("flex_attention", prove):
        yield
