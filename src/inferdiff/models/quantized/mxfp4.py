"""``quant_method: mxfp4``, as gpt-oss holds its experts."""

from __future__ import annotations

import torch

from inferdiff.models.artifact import Grid
from inferdiff.models.quantized.reader import Reader


class Mxfp4(Reader):
    def name_of(self, key: str) -> str | None:
        return None if key.endswith("_proj_scales") else key.removesuffix("_blocks")

    def grid(self, name: str) -> Grid | None:
        return Grid(4, 32, True, mantissa=1, scales_by_twos=True) if f"{name}_blocks" in self.files else None

    def dequantize(self, name: str) -> torch.Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        parts = (self.tensor(f"{name}_{part}") for part in ("blocks", "scales"))
        weight: torch.Tensor = convert_moe_packed_tensors(*parts, dtype=torch.float32).cpu()
        return weight
