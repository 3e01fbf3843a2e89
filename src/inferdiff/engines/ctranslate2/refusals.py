"""The errors by which CTranslate2 says that it cannot run a path here, each with what would make it run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import ctranslate2

from inferdiff.core.errors import NotRun
from inferdiff.core.failures import engine_call
from inferdiff.engines.ctranslate2 import cublas

_PATTERNS = (
    r"Flash ?[Aa]ttention",
    r"do not support efficient",
    r"not compiled with CUDA|CUDA driver version|no CUDA-capable device|Library .* is not found",
    r"Unsupported model (binary version|revision|spec)",
    r"incompatible (constructor|function) arguments",  # an older release, which lacks an option
)
_LAST_WITH_FLASH = "4.3.1"
_FLASH_GPUS = "a GPU of compute capability 8.x or 9.0 (Ampere, Ada or Hopper, and none newer)"


@contextlib.contextmanager
def refusable(call: str) -> Iterator[None]:
    """An ``engine_call`` that knows CTranslate2's refusals."""
    try:
        with engine_call(call, _PATTERNS):
            yield
    except NotRun as refusal:
        if cublas.LIBRARY in str(refusal) and (why := cublas.load()):
            raise NotRun(f"CTranslate2 needs {cublas.LIBRARY} on a GPU, and {why}") from refusal
        raise


def of_flash_attention(refusal: NotRun) -> NotRun:
    """The refusal with advice. The engine's own words mislead: they tell too new a GPU to be "Ampere or newer"."""
    refused = str(refusal).rstrip(".")
    if ctranslate2.__version__ == _LAST_WITH_FLASH:
        advice = f"In {_LAST_WITH_FLASH}, flash attention takes a 16-bit compute type and {_FLASH_GPUS}"
    else:
        advice = (
            f"No wheel after {_LAST_WITH_FLASH} has flash attention. With a 16-bit compute type and {_FLASH_GPUS}, "
            'add --python "$(inferdiff worker ctranslate2-flash)"'
        )
    return NotRun(f"{refused}. {advice}")
