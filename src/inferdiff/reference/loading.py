"""Load the two models of the reference: the plain one in the candidate's dtype, and its twin in higher precision."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from inferdiff.core.errors import NotRun
from inferdiff.core.trace import Floats
from inferdiff.engines.transformers.loading import eager_twin, load, replace_weight
from inferdiff.reference.precise import precise_twin


def plain_model(
    source: Path | torch.nn.Module, device: str, dtype: str, offload: Path | None, weights: Iterable[tuple[str, Floats]]
) -> Any:
    """The model with eager attention and eager experts, and with ``weights`` in place of its own."""
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    if isinstance(source, torch.nn.Module):
        model = eager_twin(source, device, dtype)
    elif offload is None:
        model = load(source, device, dtype, **eager)
    elif importlib.util.find_spec("accelerate") is None:
        raise NotRun("the reference does not fit beside the engine, and offloading it needs accelerate")
    else:
        from inferdiff.reference.offloading import load_offloaded

        return load_offloaded(source, device, dtype, offload, weights, **eager)
    for name, values in weights:
        replace_weight(model, name, values)
    return model


def truth_model(model: Any, dtype: torch.dtype, *, resident: bool) -> Any:
    """The twin that computes in ``dtype``. It holds wide weights of its own if ``resident``, and if they fit."""
    if resident:
        with contextlib.suppress(torch.cuda.OutOfMemoryError):  # another process may have taken the room meanwhile
            return precise_twin(model, dtype, resident=True)
    return precise_twin(model, dtype, resident=False)
