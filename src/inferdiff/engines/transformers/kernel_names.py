"""What torch, transformers and pip call each attention kernel. Importing this costs nothing."""

from __future__ import annotations

from typing import NamedTuple

from inferdiff.core.kernels import HUB


class Package(NamedTuple):
    implementation: str
    name: str
    install: str
    module: str
    operators: str = ""
    """The namespace of its operators in torch, if it has any."""


BACKENDS = {"flash": "FLASH_ATTENTION", "efficient": "EFFICIENT_ATTENTION", "cudnn": "CUDNN_ATTENTION"}
"""The members of torch's ``SDPBackend``."""
RESTATED = "calls restated to suit the kernel"
"""In the path of a trace for which ``fitting.py`` had to change a call of attention."""
PACKAGES = {
    "flash_attn": Package(
        "flash_attention_2", "flash-attn", "pip install flash-attn --no-build-isolation", "flash_attn", "flash_attn::"
    ),
    "flash_attn_3": Package(
        "flash_attention_3",
        "flash-attn-3",
        "build the folder hopper/ of https://github.com/Dao-AILab/flash-attention",
        "flash_attn_interface",
        "flash_attn_3::",
    ),
    "flash_attn_4": Package("flash_attention_4", "flash-attn-4", "pip install --pre flash-attn-4", "flash_attn.cute"),
}


def implementation_of(kernel: str) -> str:
    """The ``attn_implementation`` under which transformers runs it."""
    if kernel in PACKAGES:
        return PACKAGES[kernel].implementation
    return {"eager": "eager", HUB: "eager", "flex": "flex_attention"}.get(kernel, "sdpa")
