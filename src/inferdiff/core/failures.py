"""Tell an engine's refusal from its crash."""

from __future__ import annotations

import contextlib
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from inferdiff.core.errors import POISONED, Crash, NotRun, first_line

_POISONS = re.compile(
    r"CUDA.*(device-side assert|illegal memory access|illegal instruction|misaligned address|launch failure"
    r"|launch timed out|invalid program counter|hardware stack error|uncorrectable ECC|global/shared address space)",
    re.IGNORECASE,
)
_NO_MEMORY = re.compile("can't allocate memory|out of memory|STATUS_ALLOC_FAILED")
"""cuBLAS and cuDNN report a lack of memory as STATUS_ALLOC_FAILED."""


def poisons(error: BaseException) -> bool:
    """Whether it is one of the errors after which CUDA refuses every call of the same process."""
    return bool(_POISONS.search(str(error)))


def out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))


@contextlib.contextmanager
def within_memory(who: str) -> Iterator[None]:
    """Turn running out of memory into ``NotRun``. It wraps or decorates inferdiff's own work on a device."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if out_of_memory(error):
            raise NotRun(f"{who} ran out of memory") from error
        raise


def raised(details: Mapping[str, Any]) -> str:
    """The type and the first line of the engine's own error, if a finding's details hold one."""
    error = details.get("raised")
    if not error:
        return ""
    return f"{error['type']}: {error['message']}".removesuffix(": ")


@contextlib.contextmanager
def engine_call(
    call: str, refusals: Sequence[str] = (), is_ours: Callable[[Exception], bool] | None = None
) -> Iterator[None]:
    """Wrap only the engine's own work, so that a fault in the adapter is never reported as the engine's.

    ``refusals`` are patterns of the errors by which the engine says that it does not offer a path. Any other error is a
    crash, unless ``is_ours`` says that the adapter raised it.
    """
    try:
        yield
    except NotRun:
        raise
    except Exception as error:
        if out_of_memory(error):
            raise NotRun("the device ran out of memory") from error
        if any(re.search(pattern, f"{type(error).__name__}: {error}") for pattern in refusals):
            raise NotRun(f"the engine refuses: {first_line(error)}") from error
        if is_ours and is_ours(error) and not poisons(error):
            raise
        kind = POISONED if poisons(error) else f"crash:{type(error).__name__}"
        crash = Crash(kind, f"{call} raised {first_line(error)}")
        crash.details["traceback"] = "".join(traceback.format_exception(error, limit=-8))
        message = str(error).strip().partition("\n")[0]
        file, line, *_ = traceback.extract_tb(error.__traceback__)[-1]
        crash.details["raised"] = {"type": type(error).__name__, "message": message, "file": file, "line": line}
        raise crash from error
