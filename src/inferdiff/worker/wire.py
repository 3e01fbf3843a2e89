"""Messages between a run and its worker. The two may have different releases of Python and numpy."""

from __future__ import annotations

import io
import pickle
import struct
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np

APPLY = "apply_function"
"""In place of a method: the first argument is a ``module:function`` that takes the object and the rest."""
_LENGTH = struct.Struct("<Q")


def _array(dtype: str, shape: tuple[int, ...], data: bytearray) -> Any:
    return np.frombuffer(data, dtype).reshape(shape)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # numpy's own pickles name private modules, which moved between its releases.
        if isinstance(value, np.ndarray):
            return _array, (value.dtype.str, value.shape, bytearray(value.tobytes()))
        if isinstance(value, np.generic):
            return type(value.item()), (value.item(),)
        return NotImplemented


def encode(message: Any) -> bytes:
    body = io.BytesIO()
    _Pickler(body, protocol=5).dump(message)
    return _LENGTH.pack(body.tell()) + body.getbuffer()


def decode(read: Callable[[int], bytes | bytearray]) -> Any:
    """``read`` returns exactly the bytes asked for, or raises ``EOFError``."""
    [size] = _LENGTH.unpack(read(_LENGTH.size))
    return pickle.loads(read(size))


def exactly(stream: BinaryIO, size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise EOFError
    return data
