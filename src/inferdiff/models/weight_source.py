"""The weights of a model, read from the user's own files one tensor at a time. No copy is written."""

from __future__ import annotations

import abc
import math
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from inferdiff.core.trace import Floats

if TYPE_CHECKING:
    import torch

ALL_ROWS = slice(None)
_WEIGHTS_IN_A_PIECE = 4_000_000


class WeightSource(abc.ABC):
    """Gives the tensors of ``model`` under their names in transformers. Each format has a subclass.

    Making one reads no more than headers. One with a ``folder`` reads none until it is asked for ``names`` or a
    tensor, or is checked. Each of those raises what ``check`` raises.
    """

    model: Any
    """The model on the meta device, with its config and its generation config."""
    folder: Path | None = None
    """A plain checkpoint of ``model`` that ``from_pretrained`` could load. It has these values, but for ``changed``."""

    @property
    def changed(self) -> Collection[str]:
        """The names whose values are not those in ``folder``."""
        return ()

    def changed_values(self) -> Iterator[tuple[str, Floats]]:
        """The tensors of ``changed`` as arrays, one after the other."""
        for name in self.changed:
            values = self.read(name)
            yield name, (values.float() if values.is_floating_point() else values).numpy()

    @abc.abstractmethod
    def check(self) -> None:
        """Raise ``UsageError`` if a file is missing or cut off, or does not fit the config. It reads only headers."""

    @property
    @abc.abstractmethod
    def names(self) -> Collection[str]:
        """Every parameter, a tied one under each of its names, and the buffers that the files hold."""

    @abc.abstractmethod
    def read(self, name: str, rows: slice = ALL_ROWS, device: str = "cpu") -> torch.Tensor:
        """A tensor, or some ``rows`` of its first axis, such as one expert or a part of the vocabulary.

        Only what those rows need is read. Quantized values come in float32, and others in the dtype of their file.
        The tensor is contiguous, and keeps no file mapped.
        """

    @abc.abstractmethod
    def stored_bytes(self, name: str) -> int:
        """How many bytes of the files a ``read`` of the whole tensor takes."""

    @abc.abstractmethod
    def read_ahead(self, name: str, rows: slice = ALL_ROWS) -> None:
        """Have the system fetch what a ``read`` is about to need. It returns at once."""


def span_of(rows: slice, count: int) -> slice:
    """``rows`` of a tensor with ``count`` rows, with both ends as numbers. The rows must be neighbours."""
    start, stop, step = rows.indices(count)
    assert step == 1, rows
    return slice(start, max(start, stop))


def pieces_of(shape: Sequence[int]) -> list[slice]:
    """The rows of a tensor of this shape, in pieces that take little memory. A small tensor is one piece."""
    if math.prod(shape) <= _WEIGHTS_IN_A_PIECE:
        return [ALL_ROWS]
    step = max(1, _WEIGHTS_IN_A_PIECE // math.prod(shape[1:]))
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


def rows_of(tensor: torch.Tensor, rows: slice) -> torch.Tensor:
    """A view of some rows. Unlike indexing, it also takes all rows of a single number."""
    return tensor if rows == ALL_ROWS else tensor[rows]
