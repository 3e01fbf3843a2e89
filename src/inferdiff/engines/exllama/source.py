"""Import exllama from its checkout. On a CPU, plain torch stands in for its CUDA extension."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import os
import sys
import types
from typing import Any
from unittest import mock

import torch
import torch.utils.cpp_extension

from inferdiff.core.errors import NotRun, first_line
from inferdiff.core.paths import user_path
from inferdiff.models.packed.layout import gptq_weight

FOLDER = user_path(os.environ.get("INFERDIFF_EXLLAMA", "")).absolute()
if not (FOLDER / "exllama_ext").is_dir():
    raise ImportError("INFERDIFF_EXLLAMA names no checkout of it")
_SOURCE = b"".join((FOLDER / name).read_bytes() for name in ("model.py", "generator.py"))
__version__ = f"source {hashlib.sha256(_SOURCE).hexdigest()[:8]}"
"""exllama has no releases, so a hash of its source stands for one."""


def modules(device: str) -> tuple[Any, Any]:
    """Import exllama's modules ``model`` and ``generator``. On CUDA the first import compiles its kernels."""
    sys.path.insert(0, str(FOLDER))
    with contextlib.ExitStack() as patches:
        if device == "cpu":
            sys.modules["exllama_ext"] = _extension()
            patches.enter_context(mock.patch("torch.utils.cpp_extension.load", return_value=sys.modules["exllama_ext"]))
        try:
            return importlib.import_module("model"), importlib.import_module("generator")
        except (OSError, RuntimeError) as error:
            raise NotRun(f"exllama's kernels do not build: {first_line(error)}") from error


def _extension() -> types.ModuleType:
    extension = types.ModuleType("exllama_ext")
    vars(extension).update(dict.fromkeys(("q4_matmul_lora", "half_matmul", "half_matmul_cublas", "rep_penalty")))
    vars(extension).update(dict.fromkeys(("set_tuning_params", "prepare_buffers", "cleanup"), lambda *_: None))
    vars(extension).update(
        make_q4=_make_q4, q4_matmul=_q4_matmul, rms_norm=_rms_norm, rope_=_rope, apply_rep_penalty=_no_penalty
    )
    return extension


def _make_q4(qweight: Any, qzeros: Any, scales: Any, groups: Any, device: Any) -> torch.Tensor:
    weight = gptq_weight(
        qweight.numpy(), qzeros.numpy(), scales.numpy(), None if groups.is_meta else groups.numpy(), 4, False
    )
    return torch.from_numpy(weight).half()


def _q4_matmul(values: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(torch.nn.functional.linear(values.float(), weight.float()))


def _rms_norm(values: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, epsilon: float) -> None:
    out.copy_(torch.nn.functional.rms_norm(values.float(), weight.shape, weight.float(), epsilon))


def _rope(values: torch.Tensor, sin: torch.Tensor, cos: torch.Tensor, past: int, heads: int, size: int) -> None:
    split = values.view(*values.shape[:2], heads, size)
    sin, cos = (table[0, 0, past : past + values.shape[1], None] for table in (sin, cos))
    first, second = split.chunk(2, dim=-1)
    split.copy_(split * cos + torch.cat([-second, first], dim=-1) * sin)


def _no_penalty(sequence: Any, penalty: float, sustain: int, decay: int, logits: Any) -> None:
    assert penalty == 1, "the stand-in has no repetition penalty"
