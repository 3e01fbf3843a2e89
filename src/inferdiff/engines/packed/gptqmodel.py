"""GPTQModel: it makes GPTQ and AWQ checkpoints, and runs them."""

from __future__ import annotations

import functools
import json
import os
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import gptqmodel
import torch
import transformers
from gptqmodel.quantization import config as configs

from inferdiff.core.errors import NotRun, first_line
from inferdiff.engines.packed.engine import PackedEngine
from inferdiff.engines.packed.products import wide_product
from inferdiff.models.packed.layout import quantization_of
from inferdiff.models.schemes import Scheme


class GptqModelEngine(PackedEngine):
    def __init__(self, folder: Path, device: str, dtype: str) -> None:
        backend = _backend((quantization_of(folder) or {}).get("quant_method", "gptq"), device)
        options = {"backend": backend, "device": device, "dtype": getattr(torch, dtype)}
        super().__init__(lambda: gptqmodel.GPTQModel.load(str(folder), **options).model, dtype)

    @staticmethod
    def sums_in_float16(layer: Any) -> bool:
        """True for exllama's kernel, for Marlin on Turing, and where variables ask it of Marlin or of AWQ's GEMM."""
        if "Marlin" in type(layer).__name__:
            is_turing = torch.cuda.get_device_capability(layer.qweight.device) == (7, 5)
            return is_turing or not getattr(layer, "fp32", True)
        return PackedEngine.sums_in_float16(layer) or not getattr(layer, "fp32_accum", True)


class Quantizer:
    def quantize(
        self, source: Path, folder: Path, scheme: Scheme, calibration: Sequence[Sequence[int]], device: str
    ) -> None:
        """Writes ``folder/model``."""
        common = {"bits": scheme.bits, "group_size": scheme.group, "sym": scheme.symmetric, "offload_to_disk": False}
        if scheme.method == "awq":
            config = configs.AWQConfig(device=device, **common)
        else:
            layout = configs.FORMAT.GPTQ_V2 if scheme.true_zeros else configs.FORMAT.GPTQ
            if scheme.group < 0:  # its default order of columns needs groups
                common["act_group_aware"] = False
            config = configs.GPTQConfig(device=device, desc_act=scheme.act_order, format=layout, **common)
        rows = [{"input_ids": list(tokens), "attention_mask": [1] * len(tokens)} for tokens in calibration]
        os.chdir(folder)  # it writes logs into the working directory
        try:
            model = gptqmodel.GPTQModel.load(str(source), config, dtype=torch.float16)
            linear = functools.partial(wide_product, torch.nn.functional.linear)
            with mock.patch("torch.nn.functional.linear", linear):  # a torch mode would not reach its threads
                model.quantize(rows, backend=_backend(scheme.method, "cpu"))
            model.save(str(folder / "model"))
        except Exception as error:
            cause = first_line(error) if str(error) else traceback.extract_tb(error.__traceback__)[-1].line
            raise NotRun(f"GPTQModel cannot quantize this model: {cause}") from error
        _state_the_rope_base(source, folder / "model/config.json")


def _backend(method: str, device: str) -> str:
    """The backend to ask for. On a CPU its own choice starts a C++ build, and its torch kernel compiles each shape."""
    if device != "cpu":
        return "auto"
    torch.compiler.set_stance("force_eager")
    return "torch_awq" if method == "awq" else "torch"


def _state_the_rope_base(source: Path, file: Path) -> None:
    """Also write the RoPE base where transformers 4 kept it, since auto-gptq and exllama read it from there."""
    rope = getattr(transformers.AutoConfig.from_pretrained(source), "rope_parameters", None) or {}
    if "rope_theta" in rope:
        file.write_text(json.dumps(json.loads(file.read_text()) | {"rope_theta": rope["rope_theta"]}, indent=2))
