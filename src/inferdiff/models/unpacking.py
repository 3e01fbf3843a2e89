"""A packed checkpoint's weights as transformers holds them, dequantized."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from inferdiff.core.errors import NotRun
from inferdiff.core.trace import Floats
from inferdiff.models.packed import Packed


def skeleton(folder: Path) -> Any:
    """The model of a folder's config, unquantized and without weights."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def value_in(model: Any, packed: Packed, name: str) -> Floats:
    """The packed checkpoint's value of one of the model's parameters."""
    names = packed.names()
    if name not in names and model.get_parameter(name) is model.get_input_embeddings().weight:
        name = next(each for each, parameter in model.named_parameters() if parameter is model.get_parameter(name))
    if name not in names:
        raise NotRun(f"inferdiff finds no tensor for {name} in the packed checkpoint")
    values = packed.values(name)
    if packed.group(name) and type(model.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D":
        values = values.T
    if values.shape != (shape := tuple(model.get_parameter(name).shape)):
        raise NotRun(f"{name} has the shape {values.shape}, where the model needs {shape}")
    return np.ascontiguousarray(values)


def held_weights(folder: Path, packed: Packed) -> Iterator[tuple[str, Floats]]:
    """All of them: AWQ also changes the norms."""
    model = skeleton(folder)
    for name, _ in model.named_parameters(remove_duplicate=False):
        yield name, value_in(model, packed, name)


def write_checkpoint(packed: Packed, folder: Path) -> None:
    model = skeleton(packed.folder)
    tensors = {name: torch.from_numpy(values) for name, values in held_weights(packed.folder, packed)}
    model.load_state_dict(tensors, assign=True)
    model.config.tie_word_embeddings = False
    model.save_pretrained(folder)
    if (packed.folder / "generation_config.json").is_file():
        shutil.copyfile(packed.folder / "generation_config.json", folder / "generation_config.json")
