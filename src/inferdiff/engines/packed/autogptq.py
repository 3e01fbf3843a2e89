"""auto-gptq 0.7.1, which runs only beside transformers 4."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from auto_gptq import AutoGPTQForCausalLM, BaseQuantizeConfig

from inferdiff.core.errors import NotRun
from inferdiff.engines.packed.engine import PackedEngine
from inferdiff.models.packed.layout import Packed, quantization_of


class AutoGptqEngine(PackedEngine):
    def __init__(self, folder: Path, device: str, dtype: str) -> None:
        stored = quantization_of(folder) or {}
        packed = Packed(str(folder), folder, stored)
        if packed.method != "gptq" or packed.true_zeros:
            raise NotRun("auto-gptq reads only GPTQ's first format")
        settings = {name: stored[name] for name in ("bits", "group_size", "desc_act", "sym") if name in stored}
        options: dict[str, Any] = {
            "quantize_config": BaseQuantizeConfig(**settings),
            "torch_dtype": getattr(torch, dtype),
        }
        if device == "cpu" or dtype == "float32":
            options |= {"disable_exllama": True, "disable_exllamav2": True, "use_cuda_fp16": False}
        stem = next(iter(packed.files.values())).stem.partition("-0000")[0]
        options |= {"device": "cuda:0" if device == "cuda" else device, "model_basename": stem}
        super().__init__(lambda: AutoGPTQForCausalLM.from_quantized(str(folder), **options).model, dtype)
