"""Write a checkpoint with a library that quantizes while transformers loads the model."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import transformers

from inferdiff.core.errors import NotRun, first_line
from inferdiff.models.classes import auto_class, config_in
from inferdiff.models.files import ModelFiles
from inferdiff.models.remote_code import is_trusted


def write(files: ModelFiles, scheme: str, folder: Path) -> None:
    options = {"quantization_config": _settings(scheme), "device_map": "cpu", "trust_remote_code": is_trusted()}
    try:
        model = auto_class(config_in(files.folder)).from_pretrained(files.folder, dtype=torch.bfloat16, **options)
        model.save_pretrained(folder)
    except ImportError:
        raise
    except Exception as error:
        raise NotRun(f"transformers cannot quantize this model as {scheme}: {first_line(error)}") from error


def _settings(scheme: str) -> Any:
    if scheme == "torchao-int8":
        from torchao.quantization import Int8WeightOnlyConfig

        return transformers.TorchAoConfig(Int8WeightOnlyConfig(version=2))
    if scheme == "bnb-int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
