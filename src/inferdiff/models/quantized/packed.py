"""``quant_method: gptq`` and ``awq``, and where AWQ moves its scales."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from inferdiff.models.packed.layout import PARTS, Packed
from inferdiff.models.quantized.reader import Read, Reader
from inferdiff.models.stored_weights import Grid, StoredWeights
from inferdiff.models.weight_source import ALL_ROWS, WeightSource

_LIKE_LLAMA = ("llama", "mistral", "qwen2", "qwen3")
_FOLDED_NORMS = {
    "q_proj": "input",
    "k_proj": "input",
    "v_proj": "input",
    "gate_proj": "post_attention",
    "up_proj": "post_attention",
}
"""For each projection, the norm before it, into which AWQ folds its scales."""
_FOLDED_INTO = {"o_proj": "v_proj", "down_proj": "up_proj"}
"""For the other projections, the projection before each, into whose rows AWQ folds its scales."""
_FEEDS = {feeder: later for later, feeder in _FOLDED_INTO.items()}


class PackedReader(Reader):
    on_any_device = False

    def __init__(self, name: str, folder: Path, settings: dict[str, Any]) -> None:
        super().__init__(name, folder, settings)
        self.packed = Packed(name, folder, settings)
        self.may_move_scales = self.packed.method == "awq"

    def name_of(self, key: str) -> str | None:
        return None if key.endswith(PARTS[1:]) else key.replace(".qweight", ".weight")

    def grid(self, name: str) -> Grid | None:
        group = self.packed.group(name)
        return Grid(self.packed.bits, group, self.packed.symmetric) if group else None

    def keys_of(self, name: str) -> list[str]:
        keys = (name.removesuffix(".weight") + part for part in PARTS)
        return [key for key in keys if key in self.files]

    def dequantized_shape(self, name: str) -> tuple[int, ...]:
        return self.packed.shape(name)

    def dequantize(self, name: str, read: Read) -> torch.Tensor:
        return torch.from_numpy(self.packed.values(name))

    def as_compared(self, original: WeightSource, stored: StoredWeights) -> StoredWeights:
        if self.may_move_scales and original.model.config.model_type in _LIKE_LLAMA:
            return replace(stored, values=_without_folded_scales(original, stored))
        return super().as_compared(original, stored)


def _without_folded_scales(source: WeightSource, stored: StoredWeights) -> Callable[[str, slice], torch.Tensor]:
    """A function like ``stored.values``, with AWQ's scales taken out again. ``source`` is the original.

    AWQ multiplies a matrix's columns by scales, and divides the norm or the rows that feed them by the same.
    """
    heads = source.model.config.num_key_value_heads

    def original(name: str) -> torch.Tensor:
        return source.read(name).float()

    def values(name: str) -> torch.Tensor:
        tensor: torch.Tensor = stored.values(name, ALL_ROWS)
        return tensor

    def fitted(owner: str) -> torch.Tensor:
        """The scale of each column of a matrix, by least squares against the original."""
        true = original(f"{owner}.weight")
        return (values(f"{owner}.weight") * true).sum(0) / true.square().sum(0).clamp(min=1e-30)

    def undone(name: str) -> torch.Tensor:
        owner, _, part = name.rpartition(".")
        block, _, kind = owner.rpartition(".")
        if kind.endswith("_layernorm"):  # it is checked through the matrices that it feeds
            return original(name)
        tensor = values(name)
        if part == "weight" and kind in _FOLDED_NORMS:
            norm = f"{block.rpartition('.')[0]}.{_FOLDED_NORMS[kind]}_layernorm.weight"
            tensor = tensor * (values(norm) / original(norm)).nan_to_num(1, 1, 1)
        if part == "weight" and kind in _FOLDED_INTO:
            tensor = tensor / fitted(owner).clamp(min=1e-6)
        if kind in _FEEDS:
            scales = fitted(f"{block}.{_FEEDS[kind]}")
            if len(scales) != len(tensor):  # several heads read one head of values
                scales = scales.view(heads, len(scales) // len(tensor), -1).mean(1).flatten()
            tensor = (tensor.T * scales).T if part == "weight" else tensor * scales
        return tensor

    return lambda name, rows: undone(name)[rows] if ".layers." in name else stored.values(name, rows)
