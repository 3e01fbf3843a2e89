"""Tell an engine's refusal from its crash."""

from __future__ import annotations

import contextlib
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

from inferdiff.engines.transformers.loading import out_of_memory
from inferdiff.errors import Crash, NotRun, first_line

_REFUSALS = re.compile(
    "|".join(
        (
            r"Assisted decoding requires a cache",
            r"assisted generation is not supported",
            r"only supports .* but got generation mode",
            r"cannot use beam search with a cache",
            r"Cannot use prefill chunking without a cache",
            r"does not support the quantized cache",
            r"`QuantizedCache` is only supported for",
            r"`sdpa` attention does not support",
            r"Attention sinks cannot be run on CPU",
            r"No available kernel|No viable backend",
            r"FlashAttention only supports?",
            r"No working C\+\+ compiler|Cannot find a working triton|Failed to find C compiler",
            r"NotImplementedError: .*(CPU|NYI)|NYI: ",
        )
    )
)
"""Errors by which transformers or torch say that they do not offer a path. Any other error is a crash."""


@contextlib.contextmanager
def engine_call(call: str) -> Iterator[None]:
    """Wrap only the engine's own work, so that a fault in the adapter is never reported as the engine's."""
    try:
        yield
    except NotRun:
        raise
    except Exception as error:
        if out_of_memory(error):
            raise NotRun("the device ran out of memory") from error
        if _REFUSALS.search(f"{type(error).__name__}: {error}"):
            raise NotRun(f"the engine refuses: {first_line(error)}") from error
        if _raised_by_a_hook(error):
            raise
        crash = Crash(f"crash:{type(error).__name__}", f"{call} raised {first_line(error)}")
        crash.details["traceback"] = "".join(traceback.format_exception(error, limit=-8))
        raise crash from error


def _raised_by_a_hook(error: Exception) -> bool:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    passes_through = frame.name in ("__torch_function__", "__torch_dispatch__")
    return Path(frame.filename).parent == Path(__file__).parent and not passes_through
