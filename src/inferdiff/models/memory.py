"""Whether a model fits on a device, known before its weights are downloaded."""

from __future__ import annotations

import ctypes
import gc
import re
import sys
from pathlib import Path

import psutil

_WORKING_SHARE = 1.2
"""Activations, caches and logits, as a multiple of the weights."""
_MOST_FOR_THE_ENGINE = 0.2
"""The largest share of the free memory that a reference leaves to the engine."""


def free_bytes(device: str) -> int:
    if device != "cpu":
        import torch  # late: it is slow to import

        cached_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_by_torch
    free = int(psutil.virtual_memory().available)
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):  # in a container
        text = Path(limit).read_text().strip() if Path(limit).is_file() else ""
        if text.isdecimal():
            free = min(free, int(text) - psutil.Process().memory_info().rss)
    return free


def give_back() -> None:
    """Free the memory of the models that nothing refers to any more."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    trim()


def trim() -> None:
    """Return to the system what has been freed in small pieces, which glibc would keep."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def too_large(parameters: int, device: str, dtype: str, copies: int = 1) -> str | None:
    """Why so many copies of a model do not fit on the device, if they do not."""
    needed = copies * needed_bytes(parameters, dtype)
    free = free_bytes(device)
    if needed <= free:
        return None
    return (
        f"{parameters:,} parameters in {dtype} need about {needed / 1e9:,.1f} GB, "
        f"and {device} has {free / 1e9:,.1f} GB free"
    )


def needed_bytes(parameters: int, dtype: str) -> int:
    """The memory of one running copy. ``dtype`` may name a quantization, such as ``q4_k`` or ``int8_float16``."""
    number = re.search(r"\d+", dtype)
    bits = int(number[0]) if number else 16
    scales = 0.5 if bits < 16 else 0.0
    return int(parameters * (bits + scales) / 8 * _WORKING_SHARE)


def room_for_reference(parameters: int, device: str, dtype: str, cap: int | None) -> int:
    """The bytes that a reference may take. ``cap`` is the user's. An engine that has loaded still needs to work."""
    free = free_bytes(device)
    if cap is not None:
        return min(cap, free)
    for_the_engine = needed_bytes(parameters, dtype) * (1 - 1 / _WORKING_SHARE)
    return int(free - min(for_the_engine, _MOST_FOR_THE_ENGINE * free))


def must_stream(parameters: int, dtype: str, room: int) -> bool:
    return needed_bytes(parameters, dtype) > room


def holds_a_wide_copy(parameters: int, dtype: str, room: int) -> bool:
    """Whether the truth can have weights of its own beside the model's. They are twice as wide."""
    return 3 * needed_bytes(parameters, dtype) <= room
