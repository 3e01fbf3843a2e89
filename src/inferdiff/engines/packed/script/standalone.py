"""How a script loads a packed checkpoint. It gets the source of one function, and the imports of only that one."""

from __future__ import annotations

from typing import Any

import auto_gptq
import gptqmodel
import torch

from inferdiff.engines.packed.gptqmodel import _backend
from inferdiff.engines.transformers.script.standalone import prepared


def load_gptqmodel(folder: str, device: str, dtype: str, method: str) -> Any:
    options = {"backend": _backend(method, device), "device": device, "dtype": getattr(torch, dtype)}
    return prepared(gptqmodel.GPTQModel.load(folder, **options).model)


def load_autogptq(folder: str, device: str, dtype: str, settings: dict[str, Any], stem: str) -> Any:
    options = {"quantize_config": auto_gptq.BaseQuantizeConfig(**settings), "torch_dtype": getattr(torch, dtype)}
    options |= {"device": "cuda:0" if device == "cuda" else device, "model_basename": stem}
    if device == "cpu" or dtype == "float32":
        options |= {"disable_exllama": True, "disable_exllamav2": True, "use_cuda_fp16": False}
    return prepared(auto_gptq.AutoGPTQForCausalLM.from_quantized(folder, **options).model)
