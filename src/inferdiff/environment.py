"""The versions and hardware that a result depends on."""

from __future__ import annotations

import contextlib
import platform
from importlib import metadata

from inferdiff import __version__

_OF_EVERY_RUN = ("numpy", "hypothesis")
_OF_MODELS = ("torch", "transformers", "tokenizers", *_OF_EVERY_RUN, "flash-attn", "outlines")


def environment(*, loads_a_model: bool = True) -> dict[str, str]:
    """A run that loads no model depends on neither torch nor this machine's hardware, so it names neither."""
    versions = {"inferdiff": __version__, "python": platform.python_version()}
    for package in _OF_MODELS if loads_a_model else _OF_EVERY_RUN:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    versions["system"] = f"{platform.system()} {platform.machine()}"
    return versions | _hardware() if loads_a_model else versions


def _hardware() -> dict[str, str]:
    import torch  # late: it is slow to import

    hardware = {"cpu": f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"}
    if torch.cuda.is_available():
        names = (torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count()))
        hardware["gpu"] = f"{', '.join(names)}; CUDA {torch.version.cuda}"
    return hardware


def default_device() -> str:
    return "cpu" if missing_device("cuda") else "cuda"


def missing_device(device: str) -> str | None:
    """Why the device cannot be used, in one line."""
    if device == "cpu":
        return None
    import torch  # late: it is slow to import

    if not torch.cuda.is_available():
        if not torch.version.cuda:
            return f"No GPU: torch {torch.__version__} is built without CUDA"
        return "No GPU: torch sees no CUDA device"
    if (torch.device(device).index or 0) >= torch.cuda.device_count():
        return f"No GPU {device}: torch sees {torch.cuda.device_count()}"
    return None
