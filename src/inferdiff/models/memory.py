"""Whether a model fits on a device, known before its weights are downloaded."""

from __future__ import annotations

from pathlib import Path

import psutil
import torch

_WORKING_SHARE = 1.2
"""Activations, caches and logits, as a multiple of the weights."""


def free_bytes(device: str) -> int:
    if device != "cpu":
        return (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    free = int(psutil.virtual_memory().available)
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):  # in a container
        if Path(limit).is_file() and (text := Path(limit).read_text().strip()).isdecimal():
            free = min(free, int(text) - psutil.Process().memory_info().rss)
    return free


def too_large(parameters: int, device: str, dtype: str) -> str | None:
    needed, free = needed_bytes(parameters, dtype), free_bytes(device)
    if needed <= free:
        return None
    return (
        f"{parameters:,} parameters in {dtype} need about {needed / 1e9:,.1f} GB for the engine and its "
        f"reference, and {device} has {free / 1e9:,.1f} GB free"
    )


def needed_bytes(parameters: int, dtype: str, *, resident_truth: bool = False) -> int:
    """The candidate and the reference each hold the weights. A resident truth holds them again, twice as wide."""
    copies = 4 if resident_truth else 2
    return int(parameters * getattr(torch, dtype).itemsize * copies * _WORKING_SHARE)
