"""What ModelOpt and Quark share: floats of 8 bits, or of 4 bits in pairs, each with a ``weight_scale`` beside it."""

from __future__ import annotations

import torch

from inferdiff.models.quantized.fp8 import Fp8, float_scales
from inferdiff.models.quantized.reader import Read
from inferdiff.models.stored_weights import Grid

_E2M1 = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])
_FLOAT4_VALUES = torch.cat([_E2M1, -_E2M1])
_PARTS = (".weight_scale_2", ".output_scale", ".q_scale", ".prob_output_scale", ".weight_zero_point")


class ScaledFloats(Fp8):
    may_move_scales = True

    def name_of(self, key: str) -> str | None:
        return None if key.endswith(_PARTS) else super().name_of(key)

    def grid(self, name: str) -> Grid | None:
        if not self._has_4_bits(name):
            return super().grid(name)
        group = 2 * self.shape_of(name)[-1] // self.shape_of(f"{name}_scale")[-1]
        return Grid(4, group, True, mantissa=1, scales_by_twos=self.dtype_of(f"{name}_scale") == "U8")

    def dequantized_shape(self, name: str) -> tuple[int, ...] | None:
        if not self._has_4_bits(name):
            return super().dequantized_shape(name)
        *rows, pairs = self.shape_of(name)
        return *rows, 2 * pairs

    def dequantize(self, name: str, read: Read) -> torch.Tensor:
        """The weight times its scales. NVFP4 has a second scale for the whole matrix."""
        if not self._has_4_bits(name):
            return super().dequantize(name, read)
        pairs = read(name)
        codes = torch.stack([pairs & 15, pairs >> 4], dim=-1)  # the first of a pair is in the low bits
        values = _FLOAT4_VALUES.to(pairs.device)[codes.int()]
        scales = float_scales(read(f"{name}_scale"))
        if f"{name}_scale_2" in self.files:
            scales = scales * read(f"{name}_scale_2").float()
        return values.reshape(*scales.shape, -1).mul_(scales[..., None]).flatten(-2)

    def input_limit(self, name: str) -> float:
        """Where inputs clip. The scale of NVFP4's inputs multiplies a scale of 8 bits, and that a value of 4."""
        return super().input_limit(name) * (float(_E2M1[-1]) if self._has_4_bits(name) else 1.0)

    def _has_4_bits(self, name: str) -> bool:
        return f"{name}_scale" in self.files and self.dtype_of(name) == "U8"
