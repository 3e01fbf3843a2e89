"""Tell the errors by which transformers or torch refuse a path from crashes, and lay CUDA's to the right call."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

from inferdiff.core import failures
from inferdiff.core.errors import NotRun, first_line
from inferdiff.engines.transformers import releases
from inferdiff.models.devices import sticky_cuda_error

_REFUSALS = (
    r"[Aa]ssisted decoding requires a cache",
    r"assisted generation is not supported",
    r"only supports .* but got generation mode",
    r"cannot use beam search with a cache",
    r"Cannot use prefill chunking without a cache",
    r"`use_cache` is only supported for `decoder_input_ids` of length 1",
    r"Passing a tuple for `cache` is not supported",
    r"does not support the quantized cache",
    r"`QuantizedCache` is only supported for",
    r"`sdpa` attention does not support",
    r"Attention sinks cannot be run on CPU",
    r"is incompatible with Mamba-based models",
    r"No available kernel|No viable backend",
    r"FlashAttention only supports?",
    r"No working C\+\+ compiler|Cannot find a working triton|Failed to find C compiler",
    # The host cannot fetch, build or launch a kernel.
    r"not available in the local cache|could not verify publisher trust",
    r"kernel unavailable|Failed to load the \S+ kernel",
    r"CalledProcessError: Command '\['\S*(cc|clang)\b|libcuda\.so cannot found|no kernel image is available",
    r"vocabulary provided is incompatible with the regex",
    r"NotImplementedError: .*(CPU|NYI)|NYI: ",
    *releases.REFUSALS,
)


@contextlib.contextmanager
def engine_call(call: str) -> Iterator[None]:
    with failures.engine_call(call, _REFUSALS, _raised_by_a_hook), own_errors():
        yield


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """Raise the errors of the body's own CUDA kernels. They would show only at a later call, or as one of cuBLAS."""
    require_device()
    try:
        yield
    finally:
        if error := sticky_cuda_error():
            raise error


def require_device() -> None:
    if error := sticky_cuda_error():
        raise NotRun(f"an earlier error has left this process without its device ({first_line(error)})")


def _raised_by_a_hook(error: Exception) -> bool:
    """Whether the error comes from inferdiff's own code within the model's call, and so is not the engine's."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    passes_through = frame.name in ("__torch_function__", "__torch_dispatch__")
    return Path(frame.filename).parent == Path(__file__).parent and not passes_through
