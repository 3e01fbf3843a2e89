"""Select an attention kernel or the hub's kernels, and prove that it ran."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import modeling_utils

from inferdiff.core.errors import NotApplicable, NotRun, first_line
from inferdiff.core.kernels import HUB
from inferdiff.engines.transformers import compiling, fitting, hub_kernels, releases
from inferdiff.engines.transformers.kernel_names import BACKENDS, PACKAGES, RESTATED, implementation_of
from inferdiff.engines.transformers.loading import NO_ATTENTION, has_attention


def require(kernel: str, device: str, dtype: str) -> None:
    """Raise ``NotRun`` if it is known without a model that the kernel cannot run here."""
    if device == "cpu" and kernel == HUB:
        raise NotApplicable("transformers swaps in hub kernels only on a GPU")
    if device == "cpu" and kernel not in ("eager", "flash", "flex"):
        raise NotRun("this attention kernel needs a CUDA device")
    if device != "cpu" and dtype == "float32" and kernel in ("flash", "cudnn", *PACKAGES):
        raise NotApplicable("on CUDA this attention kernel takes only 16-bit dtypes")
    package = PACKAGES.get(kernel)
    if package and not any(metadata.distributions(name=package.name)):
        raise NotRun(f"the {package.name} package is not installed: {package.install}")


def _require_layers_for(kernel: str, model: Any) -> None:
    if kernel == HUB:
        if not hub_kernels.replaceable_layers(model):
            raise NotApplicable("this release of transformers has no hub kernel for any layer of the model")
    elif kernel != "eager" and not has_attention(model):
        raise NotApplicable(NO_ATTENTION)


@contextlib.contextmanager
def running(model: Any, kernel: str | None, dtype: str) -> Iterator[set[str]]:
    """Run the body on a kernel. The set receives the operators that were seen; ``NotRun`` if there were none."""
    original = model.config._attn_implementation
    if kernel is None:
        yield {f"{original} attention"}
        return
    _require_layers_for(kernel, model)
    require(kernel, model.device.type, dtype)
    implementation = implementation_of(kernel)
    proof: set[str] = set()
    try:
        try:
            releases.set_attention(model, implementation)
        except (ValueError, ImportError) as error:
            raise NotRun(f"transformers refuses {implementation} here: {first_line(error).split('. ')[0]}") from error
        if kernel == "eager":
            if model.config._attn_implementation == "eager":
                proof.add("eager attention")
            yield proof
        elif kernel == HUB:
            with hub_kernels.running(model, proof):
                yield proof
        elif kernel in BACKENDS:
            with sdpa_kernel(getattr(SDPBackend, BACKENDS[kernel])), _SdpaWitness(kernel, proof):
                yield proof
        elif kernel in PACKAGES:
            with _replacing(implementation, functools.partial(_prove_package, kernel, proof)):
                yield proof
        else:
            with compiling.without_fallback(model), _replacing(implementation, functools.partial(_prove_flex, proof)):
                yield proof
    finally:
        releases.set_attention(model, original)
    if not proof:
        raise NotRun(f"the {kernel} kernel never ran: the model took another path")


class _Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(func.name())
        return func(*args, **(kwargs or {}))


def _prove(kernel: str, operator: str, proof: set[str], call: Callable[[], Any]) -> Any:
    """Make a call, and add the kernel's operators that ran to ``proof``. Raises ``NotRun`` if none did."""
    with _Operators() as seen:
        result = call()
    ran = {name for name in seen.names if operator in name}
    if not ran:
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
        named = dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False))
        call = named | kwargs
        takes = functools.partial(fitting.cuda_takes, self._kernel)
        if not takes(**call):
            self._proof.add(RESTATED)
        return fitting.fitted(functools.partial(self._attend, func), takes, **call)

    def _attend(self, func: Callable[..., Any], *tensors: Any, **options: Any) -> Any:
        if not fitting.cuda_takes(self._kernel, *tensors, **options):
            if self._kernel == "flash" and tensors[3] is not None and tensors[3].is_floating_point():
                raise NotApplicable(
                    "this model adds a bias to its attention scores, and torch's flash kernel takes none"
                )
            shapes = " and ".join(str(tuple(tensor.shape)) for tensor in tensors[:2])
            raise NotRun(f"torch says that its {self._kernel} kernel does not take queries and keys of {shapes}")
        operator = f"_scaled_dot_product_{self._kernel}_attention"
        return _prove(self._kernel, operator, self._proof, lambda: func(*tensors, **options))


@contextlib.contextmanager
def _replacing(implementation: str, wrap: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    """Meanwhile, ``wrap`` makes each call of that attention function of transformers."""
    attend = modeling_utils.ALL_ATTENTION_FUNCTIONS[implementation]

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrap(lambda: attend(*args, **kwargs))

    with mock.patch.dict(releases.attention_overrides(), {implementation: wrapped}):
        yield


def _prove_package(kernel: str, proof: set[str], call: Callable[[], Any]) -> Any:
    package = PACKAGES[kernel]
    if package.operators:
        return _prove(kernel, package.operators, proof, call)
    from transformers import modeling_flash_attention_utils as chosen

    result = call()
    if not getattr(chosen._flash_varlen_fn, "__module__", "").startswith(package.module):
        raise NotRun(f"attention fell back from the {kernel} kernel to another one")
    proof.add(package.module)
    return result


def _prove_flex(proof: set[str], call: Callable[[], Any]) -> Any:
    """Flex attention is a kernel only when compiled. Uncompiled, it multiplies matrices as eager attention does."""
    call()
    result, names = compiling.profiled(call)
    if not compiling.has_compiled_region(names) or any("softmax" in name for name in names):
        raise NotRun("flex attention ran uncompiled, so its kernel never ran")
    proof.add("compiled flex_attention")
    return result
