"""``quant_method: fp8``, as DeepSeek and Qwen publish it: one scale for each tensor, row or block."""

from __future__ import annotations

import math

import torch

from inferdiff.models.artifact import Grid
from inferdiff.models.quantized.reader import Reader

_SCALES = ("_scale_inv", "_scale")
_INPUT_SCALES = ("input_scale", "activation_scale")
_LARGEST = torch.finfo(torch.float8_e4m3fn).max


def float_scales(scales: torch.Tensor) -> torch.Tensor:
    """Scales in float32. A scale that is stored as a byte is a power of two, with a bias of 127."""
    return (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()


class Fp8(Reader):
    activations: str | None = "float8/row"

    def name_of(self, key: str) -> str | None:
        scales_another = any(key.endswith(end) and key.removesuffix(end) in self.files for end in _SCALES)
        return None if scales_another or key.endswith((*_INPUT_SCALES, ".kv_scale", ".k_scale", ".v_scale")) else key

    def grid(self, name: str) -> Grid | None:
        return Grid(8, 0, True, mantissa=3) if any(name + end in self.files for end in _SCALES) else None

    def dequantize(self, name: str) -> torch.Tensor:
        """The weight times its scales. transformers' own function refuses the partial last blocks of these models."""
        stored = self.tensor(name)
        scale_key = next(name + end for end in _SCALES if name + end in self.files)
        if not stored.is_floating_point():
            raise ValueError(f"it is stored as {stored.dtype}, and inferdiff reads only 8-bit floats here")
        scales = float_scales(self.tensor(scale_key))
        block = self.settings.get("weight_block_size")
        if not block or scales.numel() == 1:
            scales = scales.reshape(*scales.shape, *[1] * (stored.ndim - scales.ndim))
        else:
            needed = tuple(math.ceil(size / side) for size, side in zip(stored.shape[-2:], block, strict=True))
            if tuple(scales.shape[-2:]) != needed:
                raise ValueError(f"its scales have the shape {tuple(scales.shape)}, and its blocks need {needed}")
            scales = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
            scales = scales[..., : stored.shape[-2], : stored.shape[-1]]
        weight: torch.Tensor = stored.float() * scales
        return weight

    def input_limit(self, name: str) -> float:
        for end in _INPUT_SCALES:
            key = name.removesuffix("weight") + end
            if key in self.files:
                return float(self.tensor(key).max()) * _LARGEST
        return torch.inf
