"""``quant_method: bitsandbytes``: NF4, FP4 and LLM.int8(). That library unpacks each tensor."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import torch

from inferdiff.models.quantized.reader import Read, Reader
from inferdiff.models.stored_weights import Grid

_PARTS = re.compile(r"\.((nested_)?(absmax|quant_map)|quant_state\.bitsandbytes__\w+|SCB|weight_format)$")


class BitsAndBytes(Reader):
    library = "bitsandbytes"
    on_any_device = False

    def __init__(self, name: str, folder: Path, settings: dict[str, Any]) -> None:
        super().__init__(name, folder, settings)
        compute_dtype = str(settings.get("bnb_4bit_compute_dtype"))
        if settings.get("load_in_8bit"):
            self.activations = "int8/row"
        elif "16" in compute_dtype:
            self.activations = compute_dtype

    def name_of(self, key: str) -> str | None:
        return None if _PARTS.search(key) else key

    def grid(self, name: str) -> Grid | None:
        if f"{name}.absmax" in self.files:
            return Grid(4, 64, True, mantissa=int(f"{name}.quant_state.bitsandbytes__fp4" in self.files))
        return Grid(8, -1, True) if name.endswith(".weight") and _row_scales(name) in self.files else None

    def keys_of(self, name: str) -> list[str]:
        return super().keys_of(name) if f"{name}.absmax" in self.files else [name, _row_scales(name)]

    def dequantized_shape(self, name: str) -> tuple[int, ...]:
        if f"{name}.absmax" not in self.files:
            return self.shape_of(name)
        [state] = self._keys_from(f"{name}.quant_state.")
        return tuple(json.loads(self.tensor(state).numpy().tobytes())["shape"])

    def dequantize(self, name: str, read: Read) -> torch.Tensor:
        from bitsandbytes import functional

        weight: torch.Tensor
        if f"{name}.absmax" not in self.files:
            weight = functional.int8_vectorwise_dequant(read(name), read(_row_scales(name)))
            return weight
        parts = {key: read(key) for key in self._keys_from(f"{name}.")}
        state = functional.QuantState.from_dict(parts, torch.device("cpu"))
        state.dtype = torch.float32
        weight = functional.dequantize_4bit(read(name).view(torch.uint8), state)
        return weight


def _row_scales(name: str) -> str:
    return f"{name.removesuffix('weight')}SCB"
