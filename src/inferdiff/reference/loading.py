"""Load the two models of the reference: the plain one in the candidate's dtype, and its twin in higher precision."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from inferdiff.core.trace import Floats
from inferdiff.engines.transformers.loading import eager_twin, load, replace_weight
from inferdiff.models.weight_source import WeightSource
from inferdiff.reference import assembly
from inferdiff.reference.precise import precise_twin

_ALIGNMENT = 64


def plain_model(
    source: Path | WeightSource | torch.nn.Module, device: str, dtype: str, weights: Iterable[tuple[str, Floats]]
) -> Any:
    """The model with eager attention and eager experts, and with ``weights`` in place of its own."""
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    if isinstance(source, torch.nn.Module):
        model = eager_twin(source, device, dtype)
    elif isinstance(source, Path):
        model = load(source, device, dtype, **eager)
    elif source.folder:
        model = load(source.folder, device, dtype, **eager)
        weights = itertools.chain(source.changed_values(), weights)
    else:
        model = assembly.fill(assembly.skeleton_in(source, dtype, **eager), source, device)
    for name, values in weights:
        replace_weight(model, name, values)
    for parameter in model.parameters():
        # Weights that are mapped from a file lie at any address, and on a CPU that changes the order of a sum.
        if parameter.dtype == torch.float32 and parameter.data_ptr() % _ALIGNMENT:
            parameter.data = parameter.data.clone()
    return model


def truth_model(model: Any, dtype: torch.dtype, *, resident: bool) -> Any:
    """The twin that computes in ``dtype``. It holds wide weights of its own if ``resident``, and if they fit."""
    if resident:
        with contextlib.suppress(torch.cuda.OutOfMemoryError):  # another process may have taken the room meanwhile
            return precise_twin(model, dtype, resident=True)
    return precise_twin(model, dtype, resident=False)
