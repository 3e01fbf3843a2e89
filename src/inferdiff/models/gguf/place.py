"""Where one of transformers' parameters is in a GGUF file, and how to undo what the converter has done to it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from inferdiff.models.gguf.dequantize import read_rows
from inferdiff.models.gguf.names import layer_of
from inferdiff.models.gguf.tensor import StoredTensor
from inferdiff.models.weight_source import ALL_ROWS

Step = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Parameter:
    """A parameter or a stored buffer of a model."""

    name: str
    shape: tuple[int, ...]
    config: Any
    """The config of the model's part for text."""

    def in_its_layer(self, tensor: str) -> str:
        """The whole name of a tensor, such as ``attn_q.weight``, in this parameter's layer."""
        return f"blk.{layer_of(self.name)}.{tensor}"


def _as_stored(values: torch.Tensor) -> torch.Tensor:
    return values


@dataclass(frozen=True)
class Place:
    tensors: tuple[StoredTensor, ...]
    restore: Callable[..., torch.Tensor] = _as_stored
    """Makes the parameter from the values of these tensors."""
    keeps_rows: bool = True
    """Whether a row of the parameter, such as an expert, is made from the same row of the tensors alone."""

    @property
    def name(self) -> str:
        return self.tensors[0].name

    @property
    def is_rearranged(self) -> bool:
        return self.restore is not _as_stored

    def then(self, step: Step, *, keeps_rows: bool) -> Place:
        return Place(self.tensors, lambda *values: step(self.restore(*values)), self.keeps_rows and keeps_rows)

    def shape(self) -> tuple[int, ...] | None:
        """The shape of what it gives, found without reading. ``None`` if the tensors do not fit its steps."""
        try:
            return tuple(self.restore(*(torch.empty(tensor.shape, device="meta") for tensor in self.tensors)).shape)
        except (RuntimeError, IndexError, ValueError):
            return None

    def read(self, rows: slice = ALL_ROWS, device: str = "cpu") -> torch.Tensor:
        if self.keeps_rows:
            return self.restore(*(read_rows(tensor, rows, device) for tensor in self.tensors)).contiguous()
        whole = self.restore(*(read_rows(tensor, ALL_ROWS, device) for tensor in self.tensors))
        return whole.contiguous() if rows == ALL_ROWS else whole[rows].clone(memory_format=torch.contiguous_format)

    def read_ahead(self, rows: slice = ALL_ROWS) -> None:
        for tensor in self.tensors:
            tensor.range_of(rows if self.keeps_rows else ALL_ROWS).read_ahead()
