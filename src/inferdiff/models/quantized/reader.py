"""What is asked of a checkpoint's tensors. Each method of quantizing has a subclass."""

from __future__ import annotations

import bisect
import contextlib
import importlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from inferdiff.core.errors import UsageError, first_line
from inferdiff.core.failures import out_of_memory
from inferdiff.models.file_ranges import FileRange
from inferdiff.models.safetensor_files import TensorFiles
from inferdiff.models.stored_weights import Grid, StoredWeights
from inferdiff.models.weight_source import ALL_ROWS, WeightSource, rows_of, span_of

Read = Callable[[str], torch.Tensor]
"""Gives a stored tensor by its key."""


class Reader(TensorFiles):
    """Reads one method's tensors. A ``key`` is a stored tensor's, a ``name`` what it would be called unquantized."""

    is_quantized = True
    activations: str | None = None
    """What its runtimes round the inputs of the quantized matrices to."""
    cache: str | None = None
    may_move_scales = False
    """Whether its makers move scales between the tensors of a layer, as AWQ and SmoothQuant do."""
    only_for_servers = False
    """Whether transformers has no quantizer for it. It would load the weights without their scales."""
    library = ""
    """The module that reading it needs."""
    by_rows: tuple[str, ...] = ()
    """What follows a name in the keys of those stored tensors that have a row for each row, or each block of rows."""
    on_any_device = True
    """Whether it dequantizes in plain torch. Otherwise it does on the CPU, where no kernel under test runs."""

    def __init__(self, name: str, folder: Path, settings: dict[str, Any]) -> None:
        """``settings`` are the checkpoint's ``quantization_config``."""
        super().__init__(folder)
        self.name = name
        self.settings = settings
        self._unsliced: tuple[str, torch.Tensor] | None = None
        """The last matrix that had to be dequantized whole for some rows. More of its rows will be asked for."""
        try:
            if self.library:
                importlib.import_module(self.library)
        except ImportError as error:
            package = self.library.replace("_", "-")
            raise UsageError(f"{name} needs {package} ({first_line(error)}): pip install {package}") from error

    def name_of(self, key: str) -> str | None:
        """The name of the tensor that a stored one stands for. A scale or a zero point has none."""
        raise NotImplementedError

    def grid(self, name: str) -> Grid | None:
        """The levels that a tensor's weights lie on. ``None`` if it is not quantized."""
        raise NotImplementedError

    def dequantize(self, name: str, read: Read) -> torch.Tensor:
        """The values of what ``read`` gives, which may be only some rows of the tensors in ``by_rows``."""
        raise NotImplementedError

    def dequantized_shape(self, name: str) -> tuple[int, ...] | None:
        """The shape that ``dequantize`` gives the whole tensor. ``None`` if only dequantizing tells it."""
        raise NotImplementedError

    def block_rows(self, name: str) -> int | None:
        """How many rows of a quantized tensor must be read together. ``None`` stands for all."""
        return 1 if self.by_rows else None

    def keys_of(self, name: str) -> list[str]:
        """The stored tensors that a quantized one is made of."""
        return [key for key in self._keys_from(name) if self.name_of(key) in (None, name)]

    def input_limit(self, name: str) -> float:
        """Where a stored scale makes a matrix clip its inputs."""
        return torch.inf

    def as_compared(self, original: WeightSource, stored: StoredWeights) -> StoredWeights:
        """Its weights as they are compared with those of the ``original``."""
        return replace(stored, may_move_scales=self.may_move_scales)

    def names(self) -> list[str]:
        return sorted(set(filter(None, map(self.name_of, self.files))))

    def shape(self, name: str) -> tuple[int, ...] | None:
        """The shape of ``values``, if it is known without them."""
        with self._fitting(name):
            return self.dequantized_shape(name) if self.grid(name) else self.shape_of(name)

    def values(self, name: str, rows: slice = ALL_ROWS, device: str = "cpu") -> torch.Tensor:
        """Some rows of a tensor: in float32 if it is quantized, and otherwise as they are stored."""
        with self._fitting(name):
            if not self.grid(name):
                stored: torch.Tensor = self.tensor(name, rows).to(device)
                return stored
            needed, kept = self._rows_needed(name, rows)
            place = device if self.on_any_device else "cpu"
            if self._unsliced and self._unsliced[0] == name:
                values = self._unsliced[1]
            else:
                self._unsliced = None
                values = self.dequantize(name, lambda key: self.tensor(key, needed.get(key, ALL_ROWS)).to(place))
        self._unsliced = (name, values) if rows != ALL_ROWS and not needed else None
        wanted = rows_of(values, kept)
        return wanted.to(device, torch.float32, copy=bool(self._unsliced) or wanted.shape != values.shape)

    def ranges(self, name: str, rows: slice = ALL_ROWS) -> list[FileRange]:
        """What ``values`` reads of the files."""
        if not self.grid(name):
            return [self.range_of(name, rows)]
        needed, _ = self._rows_needed(name, rows)
        return [self.range_of(key, needed.get(key, ALL_ROWS)) for key in self.keys_of(name)]

    def _rows_needed(self, name: str, rows: slice) -> tuple[dict[str, slice], slice]:
        """The stored tensors of which some rows are enough, and where ``rows`` lie in what those give."""
        block = None if rows == ALL_ROWS else self.block_rows(name)
        shape = self.dequantized_shape(name) if block else None
        if not block or not shape:
            return {}, rows
        span = span_of(rows, shape[0])
        blocks = slice(span.start // block, math.ceil(span.stop / block))
        first = blocks.start * block
        by_length = {(math.ceil(shape[0] / block),): blocks, shape[:1]: slice(first, blocks.stop * block)}
        keys = [name + ending for ending in self.by_rows if name + ending in self.files]
        needed = {key: by_length.get(self.shape_of(key)[:1], ALL_ROWS) for key in keys}
        return needed, slice(span.start - first, span.stop - first)

    @cached_property
    def _sorted_keys(self) -> list[str]:
        return sorted(self.files)

    def _keys_from(self, start: str) -> list[str]:
        """The keys that start with this."""
        keys = self._sorted_keys
        return keys[bisect.bisect_left(keys, start) : bisect.bisect_left(keys, f"{start}\U0010ffff")]

    @contextlib.contextmanager
    def _fitting(self, name: str) -> Iterator[None]:
        try:
            yield
        except (KeyError, ValueError, IndexError, RuntimeError, AssertionError) as error:
            if out_of_memory(error):
                raise
            raise UsageError(
                f"The quantized tensors of {name} in {self.folder} do not fit together ({first_line(error)})."
            ) from error


class Unquantized(Reader):
    """Reads a plain checkpoint."""

    is_quantized = False

    def name_of(self, key: str) -> str:
        return key

    def grid(self, name: str) -> Grid | None:
        return None
