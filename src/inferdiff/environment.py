"""The versions and hardware that a result depends on."""

from __future__ import annotations

import contextlib
import platform
from importlib import metadata

import torch

from inferdiff import __version__


def environment() -> dict[str, str]:
    versions = {"inferdiff": __version__, "python": platform.python_version()}
    for package in ("torch", "transformers", "tokenizers", "numpy", "hypothesis", "flash-attn", "outlines"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    versions["system"] = f"{platform.system()} {platform.machine()}"
    versions["cpu"] = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    if torch.cuda.is_available():
        names = (torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count()))
        versions["gpu"] = f"{', '.join(names)}; CUDA {torch.version.cuda}"
    return versions


def default_device() -> str:
    return "cpu" if missing_device("cuda") else "cuda"


def missing_device(device: str) -> str | None:
    """Why the device cannot be used, in one line."""
    if device == "cpu":
        return None
    if not torch.cuda.is_available():
        if not torch.version.cuda:
            return f"No GPU: torch {torch.__version__} is built without CUDA"
        return "No GPU: torch sees no CUDA device"
    if (torch.device(device).index or 0) >= torch.cuda.device_count():
        return f"No GPU {device}: torch sees {torch.cuda.device_count()}"
    return None
