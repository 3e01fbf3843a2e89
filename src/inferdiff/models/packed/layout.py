"""A packed GPTQ or AWQ checkpoint, unpacked from the formats' definitions and apart from any runtime."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np

from inferdiff.core.documents import parse
from inferdiff.core.errors import UsageError, first_line
from inferdiff.core.trace import Floats, Ints
from inferdiff.models.safetensor_files import TensorFiles, has_weights

_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
"""Where each of eight neighbouring columns stands in its word."""
PARTS = (".qweight", ".qzeros", ".scales", ".g_idx")
_PLACES = (
    ("config.json", "quantization_config"),
    ("config.json", "text_config", "quantization_config"),
    ("quantize_config.json",),
    ("hf_quant_config.json", "quantization"),
)
"""Files, and the keys within them. Early checkpoints of auto-gptq and of ModelOpt have only a file of their own."""


def quantization_of(folder: Path) -> dict[str, Any] | None:
    """A checkpoint's quantization settings, wherever it keeps them. ``None`` if it is not quantized."""
    for name, *keys in _PLACES:
        try:
            document = parse((folder / name).read_bytes())
        except (OSError, ValueError):
            continue
        settings = document
        for key in keys:
            settings = settings.get(key) if isinstance(settings, dict) else None
        if isinstance(settings, dict):
            is_of_mlx = name == "config.json" and "quantization" in document  # it names no method
            return {"quant_method": "MLX"} | settings if is_of_mlx else settings
    return None


def has_plain_weights(folder: Path) -> bool:
    """Whether a checkpoint's folder has weights, and they are not quantized."""
    return has_weights(folder) and quantization_of(folder) is None


def unpack(words: Ints, bits: int) -> Ints:
    """Each row of 32-bit words as one stream of ``bits``-wide numbers, lowest first."""
    return unpack_bytes(np.ascontiguousarray(words, "<i4").view(np.uint8), bits)


def unpack_bytes(rows: Ints, bits: int) -> Ints:
    stream = np.unpackbits(rows.view(np.uint8), axis=-1, bitorder="little")
    return np.packbits(stream.reshape(len(rows), -1, bits), axis=-1, bitorder="little")[..., 0].astype(np.int16)


def gptq_weight(
    qweight: Ints, qzeros: Ints, scales: Floats, groups: Ints | None, bits: int, true_zeros: bool
) -> Floats:
    """The weight, with a row for each output."""
    levels = unpack(qweight.T, bits)
    offset = 0 if true_zeros else 1  # the first format stores each zero point minus one
    zeros = (unpack(qzeros, bits) + offset) % (1 << bits)
    if groups is None:
        group_size = math.ceil(levels.shape[1] / len(scales))
        groups = np.arange(levels.shape[1]) // group_size
    weight: Floats = (levels - zeros[groups].T) * scales[groups].T.astype(np.float32)
    return weight


def _awq_weight(qweight: Ints, qzeros: Ints, scales: Floats) -> Floats:
    """The weight of AWQ's GEMM layout, with a row for each output."""

    def in_order(words: Ints) -> Ints:
        return unpack(words, 4).reshape(len(words), -1, 8)[..., _AWQ_ORDER]

    levels = in_order(qweight)
    grouped = levels.reshape(len(scales), -1, scales.shape[1]) - in_order(qzeros).reshape(len(scales), 1, -1)
    weight: Floats = (grouped * scales[:, None]).reshape(len(levels), -1).T.astype(np.float32)
    return weight


class Packed(TensorFiles):
    def __init__(self, name: str, folder: Path, settings: dict[str, Any]) -> None:
        super().__init__(folder)
        self.method = str(settings.get("quant_method", "gptq")).lower()
        self.bits = settings.get("bits", settings.get("w_bit", 0))
        layout = str(settings.get("checkpoint_format") or settings.get("version") or settings.get("format") or "")
        known = {"gptq": ("", "gptq", "gptq_v2"), "awq": ("", "gemm")}
        known_bits = (4,) if self.method == "awq" else (2, 3, 4, 8)
        if layout.lower() not in known.get(self.method, ()) or self.bits not in known_bits:
            width = f"in {self.bits} bits" if self.bits else ""
            what = " ".join(part for part in (self.method, layout, width) if part)
            raise UsageError(f"{name} is quantized as {what}. inferdiff reads GPTQ, and 4-bit AWQ in the GEMM layout.")
        self.true_zeros = layout == "gptq_v2"
        self.symmetric = self.method == "gptq" and bool(settings.get("sym", True))

    def group(self, name: str) -> int | None:
        """How many weights of a parameter share a scale, if it is packed."""
        owner = name.removesuffix(".weight")
        if f"{owner}.qweight" not in self.files:
            return None
        return math.ceil(self.shape(name)[1] / self.shape_of(f"{owner}.scales")[0])

    def shape(self, name: str) -> tuple[int, int]:
        """The outputs and the inputs of a packed weight. GPTQ packs along the inputs, and AWQ along the outputs."""
        (inputs, outputs), _, _ = (self.shape_of(name.removesuffix(".weight") + part) for part in PARTS[:3])
        if self.method == "gptq":
            return outputs, inputs * 32 // self.bits
        return outputs * 32 // self.bits, inputs

    def values(self, name: str) -> Floats:
        """A parameter's values. A packed weight has a row for each output."""
        owner = name.removesuffix(".weight")
        if f"{owner}.qweight" not in self.files:
            values: Floats = self._tensor(name)
            return values
        try:
            qweight, qzeros, scales = (self._tensor(owner + part) for part in PARTS[:3])
            if self.method == "gptq":
                groups = self._tensor(f"{owner}.g_idx") if f"{owner}.g_idx" in self.files else None
                return gptq_weight(qweight, qzeros, scales, groups, self.bits, self.true_zeros)
            return _awq_weight(qweight, qzeros, scales)
        except (KeyError, ValueError, IndexError) as error:
            raise UsageError(
                f"The packed tensors of {owner} in {self.folder} do not fit together ({first_line(error)})."
            ) from error

    def _tensor(self, key: str) -> Any:
        tensor = self.tensor(key)
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy()
