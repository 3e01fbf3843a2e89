"""``quant_method: torchao``, in safetensors. That library rebuilds and dequantizes each tensor."""

from __future__ import annotations

import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from inferdiff.models.quantized.reader import Read, Reader
from inferdiff.models.stored_weights import Grid

_PART = re.compile(r"(.*)\._(\w+?)_(qdata|scale|scale_and_zero|per_tensor_scale|zero_point|act_\w+)")


class TorchAo(Reader):
    library = "torchao"
    on_any_device = False

    def __init__(self, name: str, folder: Path, settings: dict[str, Any]) -> None:
        super().__init__(name, folder, settings)
        as_text = json.dumps(settings)
        rounding = re.search(r"(Int8|Float8)(Dynamic|Static)Activation", as_text)
        if rounding and rounding[1] == "Float8":
            self.activations = "float8/row"
        elif rounding:
            self.activations = "int8/tensor" if "PerTensor" in as_text else "int8/row"

    @cached_property
    def _metadata(self) -> dict[str, str]:
        metadata: dict[str, str] = {}
        for path in set(self.files.values()):
            with safe_open(path, framework="np") as tensors:
                metadata |= tensors.metadata() or {}
        return metadata

    def name_of(self, key: str) -> str | None:
        part = _PART.fullmatch(key)
        return f"{part[1]}.{part[2]}" if part else key

    def grid(self, name: str) -> Grid | None:
        if name in self.files:
            return None
        about = json.loads(self._metadata[name])
        kind = about["_type"]
        block = about["_data"].get("block_size") or [1, 16]
        group = block[-1] if block[-2] == 1 else 0
        bits = 4 if "4" in kind else 8
        if narrow := re.search(r"int(\d)", json.dumps(about["_data"].get("target_dtype"))):
            bits = int(narrow[1])
        if kind.startswith("Int"):
            return Grid(bits, group, symmetric=True)
        return Grid(bits, group, symmetric=True, mantissa=3 if bits == 8 else 1)

    def keys_of(self, name: str) -> list[str]:
        owner, _, attribute = name.rpartition(".")
        return [key for key in self._keys_from(f"{owner}._{attribute}_") if self.name_of(key) == name]

    def dequantized_shape(self, name: str) -> None:
        """Each kind of tensor packs its weights in a way of its own."""

    def dequantize(self, name: str, read: Read) -> torch.Tensor:
        from torchao.prototype.safetensors.safetensors_support import unflatten_tensor_state_dict

        parts = {key: read(key) for key in self.keys_of(name)}
        about = {name: self._metadata[name], "tensor_names": json.dumps([name])}
        stored = unflatten_tensor_state_dict(parts, about)[0][name]
        weight: torch.Tensor = stored.dequantize(torch.float32)
        before = getattr(stored, "act_pre_scale", None)  # AWQ and SmoothQuant multiply the inputs by it
        return weight if before is None else weight * before
