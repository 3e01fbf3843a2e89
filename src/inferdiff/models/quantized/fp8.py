"""``quant_method: fp8``, as DeepSeek and Qwen publish it: one scale for each tensor, row or block."""

from __future__ import annotations

import math

import torch

from inferdiff.models.quantized.reader import Read, Reader
from inferdiff.models.stored_weights import Grid

_SCALES = ("_scale_inv", "_scale")
_INPUT_SCALES = ("input_scale", "activation_scale")
_LARGEST = torch.finfo(torch.float8_e4m3fn).max


def float_scales(scales: torch.Tensor) -> torch.Tensor:
    """Scales in float32. A scale that is stored as a byte is a power of two, with a bias of 127."""
    return (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()


class Fp8(Reader):
    activations: str | None = "float8/row"
    by_rows = ("", *_SCALES)

    def name_of(self, key: str) -> str | None:
        scales_another = any(key.endswith(end) and key.removesuffix(end) in self.files for end in _SCALES)
        return None if scales_another or key.endswith((*_INPUT_SCALES, ".kv_scale", ".k_scale", ".v_scale")) else key

    def grid(self, name: str) -> Grid | None:
        return Grid(8, 0, True, mantissa=3) if any(name + end in self.files for end in _SCALES) else None

    def block_rows(self, name: str) -> int | None:
        block = self._block(name)
        return block[0] if block and len(self.shape_of(name)) == 2 else 1

    def dequantized_shape(self, name: str) -> tuple[int, ...] | None:
        shape = self.shape_of(name)
        if not self.dtype_of(name).startswith(("F", "BF")):
            raise ValueError(f"it is stored as {self.dtype_of(name)}, and inferdiff reads only 8-bit floats here")
        if block := self._block(name):
            needed = tuple(math.ceil(size / side) for size, side in zip(shape[-2:], block, strict=True))
            scales = self.shape_of(self._scale_key(name))
            if scales[-2:] != needed:
                raise ValueError(f"its scales have the shape {scales}, and its blocks need {needed}")
        return shape

    def dequantize(self, name: str, read: Read) -> torch.Tensor:
        """The weight times its scales. transformers' own function refuses the partial last blocks of these models."""
        weight = read(name).float()
        scales = float_scales(read(self._scale_key(name)))
        block = self._block(name)
        if not block:
            return weight.mul_(scales.reshape(*scales.shape, *[1] * (weight.ndim - scales.ndim)))
        of_columns = scales.repeat_interleave(block[1], -1)[..., : weight.shape[-1]]
        for rows, its_scales in zip(weight.split(block[0], -2), of_columns.split(1, -2), strict=True):
            rows.mul_(its_scales)
        return weight

    def _scale_key(self, name: str) -> str:
        return next(name + end for end in _SCALES if name + end in self.files)

    def _block(self, name: str) -> list[int] | None:
        """The rows and the columns that share a scale, if the tensor has a scale for each block."""
        has_one_scale = math.prod(self.shape_of(self._scale_key(name))) == 1
        return None if has_one_scale else self.settings.get("weight_block_size")

    def input_limit(self, name: str) -> float:
        for end in _INPUT_SCALES:
            key = name.removesuffix("weight") + end
            if key in self.files:
                return float(self.tensor(key).max()) * _LARGEST
        return torch.inf
