"""``quant_method: mxfp4``, as gpt-oss holds its experts."""

from __future__ import annotations

import torch

from inferdiff.models.quantized.reader import Read, Reader
from inferdiff.models.stored_weights import Grid


class Mxfp4(Reader):
    by_rows = ("_blocks", "_scales")

    def name_of(self, key: str) -> str | None:
        return None if key.endswith("_proj_scales") else key.removesuffix("_blocks")

    def grid(self, name: str) -> Grid | None:
        return Grid(4, 32, True, mantissa=1, scales_by_twos=True) if f"{name}_blocks" in self.files else None

    def dequantized_shape(self, name: str) -> tuple[int, ...]:
        experts, outputs, groups, pairs = self.shape_of(f"{name}_blocks")
        scales = self.shape_of(f"{name}_scales")
        if scales != (experts, outputs, groups):
            raise ValueError(f"its scales have the shape {scales}, and its blocks need {(experts, outputs, groups)}")
        return experts, 2 * groups * pairs, outputs

    def dequantize(self, name: str, read: Read) -> torch.Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        parts = (read(name + ending) for ending in self.by_rows)
        weight: torch.Tensor = convert_moe_packed_tensors(*parts, dtype=torch.float32)
        return weight
