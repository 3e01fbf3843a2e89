"""One tensor of a GGUF file. Reading it maps no file."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from inferdiff.core.errors import NotRun
from inferdiff.core.trace import Floats
from inferdiff.models.file_ranges import FileRange
from inferdiff.models.weight_source import ALL_ROWS, span_of


@dataclass(frozen=True)
class StoredTensor:
    name: str
    tensor_type: gguf.GGMLQuantizationType
    shape: tuple[int, ...]
    """In the order of numpy and torch, which is the reverse of the file's."""
    path: Path
    data_offset: int
    n_bytes: int
    scale: StoredTensor | None = None
    """The second scale of an NVFP4 matrix: one for the matrix, or one for each expert."""

    @property
    def n_elements(self) -> int:
        return math.prod(self.shape)

    @property
    def is_quantized(self) -> bool:
        return bool(gguf.GGML_QUANT_SIZES[self.tensor_type][0] > 1)

    def read_bytes(self, rows: slice = ALL_ROWS) -> Any:
        """The stored bytes of some ``rows`` of the first axis. A vector is one block of bytes, and is read whole."""
        part = self.range_of(rows)
        stored = np.empty(part.size, np.uint8)
        part.read_into(stored)
        return stored

    def values(self) -> Floats:
        """All of it in float32, without torch, and without its second scale."""
        return self.dequantized(self.read_bytes()).reshape(self.shape)

    def dequantized(self, blocks: Any) -> Floats:
        """The values of some of its blocks, by the gguf package."""
        try:
            values: Floats = gguf.dequantize(blocks, self.tensor_type)
        except NotImplementedError as error:
            raise NotRun(f"the gguf package cannot read tensors of type {self.tensor_type.name}") from error
        return values

    def range_of(self, rows: slice = ALL_ROWS) -> FileRange:
        if len(self.shape) == 1 or not self.n_bytes:
            return FileRange(self.path, self.data_offset, self.n_bytes)
        span = span_of(rows, self.shape[0])
        row_bytes = self.n_bytes // self.shape[0]
        return FileRange(self.path, self.data_offset + span.start * row_bytes, (span.stop - span.start) * row_bytes)
