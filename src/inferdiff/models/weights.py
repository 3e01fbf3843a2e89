"""A checkpoint's model on the CPU, with its weights or without."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from inferdiff.core.errors import UsageError, first_line
from inferdiff.models.classes import auto_class, config_in, unquantized_config_in
from inferdiff.models.remote_code import is_trusted
from inferdiff.models.stored_tensors import REPORTING, require_whole


def parameters_of(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """A checkpoint's parameters with their names. Tied ones come once."""
    for name, parameter in load_whole(folder).named_parameters():
        yield name, parameter.data


def stored_dtype(folder: Path) -> str:
    """The dtype of most of a checkpoint's tensors."""
    counts: Counter[str] = Counter()
    for path in folder.glob("model*.safetensors"):
        try:
            with safe_open(path, framework="pt") as tensors:
                counts.update(tensors.get_slice(key).get_dtype() for key in tensors.keys())  # noqa: SIM118 (not a dict)
        except SafetensorError as error:
            raise UsageError(f"Cannot load the model: {path} ({first_line(error)}).") from error
    commonest = max(counts, key=counts.__getitem__, default="")
    return {"F16": "float16", "BF16": "bfloat16"}.get(commonest, "float32")


def skeleton(folder: Path) -> Any:
    """The model of a folder's config, unquantized and without weights."""
    config = unquantized_config_in(folder)
    with torch.device("meta"):
        return auto_class(config).from_config(config, dtype=torch.float32, trust_remote_code=is_trusted())


def load_whole(folder: Path) -> Any:
    """A checkpoint's model on the CPU, in its stored dtype. Raises ``UsageError`` if any tensor does not fit."""
    try:
        config = config_in(folder)
        auto = auto_class(config)
        model, loaded = auto.from_pretrained(
            folder, dtype=stored_dtype(folder), trust_remote_code=is_trusted(), **REPORTING
        )
    except Exception as error:
        raise UsageError(f"Cannot load the model: {folder} ({first_line(error)}).") from error
    require_whole(folder, model, loaded)
    return model
