"""What the check of a quantized model's weights must know of how they are stored."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple


class Grid(NamedTuple):
    """The levels that a quantized tensor's weights lie on."""

    bits: int
    group: int
    """How many weights of a row share a scale. -1 stands for the whole row, and 0 for the whole matrix."""
    symmetric: bool
    mantissa: int = 0
    """The bits of the mantissa, where the levels are floating-point numbers."""
    scales_by_twos: bool = False
    """Whether each scale is a power of two."""


@dataclass(frozen=True)
class StoredWeights:
    """How to read a quantized model's weights. Each function takes the name of one of the original's parameters."""

    values: Callable[[str, slice], Any]
    """Some rows of the dequantized values, as a tensor of torch in float32."""
    grid: Callable[[str], Grid | None]
    label: Callable[[str], str] = str
    """What the file calls the tensor."""
    may_move_scales: bool = False
    """Whether a layer may be right as a whole, though its tensors are not the original's one by one."""
    left_out: Collection[str] = ()
    """Parameters that are not quantized, and whose stored form is not known."""
