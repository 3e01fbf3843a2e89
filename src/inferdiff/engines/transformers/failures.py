"""The errors by which transformers or torch say that they do not offer a path."""

from __future__ import annotations

import contextlib
import traceback
from pathlib import Path

from inferdiff.engines import failures
from inferdiff.engines.transformers import releases

_REFUSALS = (
    r"Assisted decoding requires a cache",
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
    r"No available kernel|No viable backend",
    r"FlashAttention only supports?",
    r"No working C\+\+ compiler|Cannot find a working triton|Failed to find C compiler",
    r"vocabulary provided is incompatible with the regex",
    r"NotImplementedError: .*(CPU|NYI)|NYI: ",
    *releases.REFUSALS,
)


def engine_call(call: str) -> contextlib.AbstractContextManager[None]:
    return failures.engine_call(call, _REFUSALS, _raised_by_a_hook)


def _raised_by_a_hook(error: Exception) -> bool:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    passes_through = frame.name in ("__torch_function__", "__torch_dispatch__")
    return Path(frame.filename).parent == Path(__file__).parent and not passes_through
