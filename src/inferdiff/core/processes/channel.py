"""Messages between a parent and a child that answers it. The two may have different releases of Python and numpy."""

from __future__ import annotations

import io
import math
import pickle
import select
import socket
import struct
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

_LENGTH = struct.Struct("<Q")
_LONGEST_POLL_SECONDS = 60


class Channel:
    """One end of a two-way connection that carries pickled objects.

    Sending and receiving raise ``EOFError`` once the other end is closed, and ``TimeoutError`` at their ``deadline``,
    which is a time by ``time.monotonic()``.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        connection.set_inheritable(False)  # a program that this process starts would hold it open after its death
        connection.setblocking(False)  # or a large message would wait for its reader past the deadline

    def __reduce__(self) -> tuple[type[Channel], tuple[socket.socket]]:
        """As an argument of ``Child.fork``, it is set up anew in the child."""
        return Channel, (self._socket,)

    @classmethod
    def pair(cls) -> tuple[Channel, Channel]:
        """Both ends. The parent closes the child's end once the child has it, or it would miss the child's death."""
        first, second = socket.socketpair()
        return cls(first), cls(second)

    @classmethod
    def inherited(cls, descriptor: int) -> Channel:
        """The end that the parent has passed to this process."""
        return cls(socket.socket(fileno=descriptor))

    def send(self, message: Any, deadline: float = math.inf) -> None:
        body = io.BytesIO()
        _Pickler(body, protocol=5).dump(message)
        unsent = memoryview(_LENGTH.pack(body.tell()) + body.getbuffer())
        while unsent:
            if not _poll([self], select.POLLOUT, deadline):
                raise TimeoutError
            try:
                count = self._socket.send(unsent)
            except ConnectionError as error:
                raise EOFError from error
            unsent = unsent[count:]

    def receive(self, deadline: float = math.inf) -> Any:
        [size] = _LENGTH.unpack(self._read(_LENGTH.size, deadline))
        return pickle.loads(self._read(size, deadline))

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def __enter__(self) -> Channel:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _read(self, size: int, deadline: float) -> bytearray:
        data = bytearray(size)
        unfilled = memoryview(data)
        while unfilled:
            if not _poll([self], select.POLLIN, deadline):
                raise TimeoutError
            try:
                count = self._socket.recv_into(unfilled)
            except ConnectionError as error:
                raise EOFError from error
            if not count:
                raise EOFError
            unfilled = unfilled[count:]
        return data


def wait_for_any(channels: Sequence[Channel], deadline: float) -> bool:
    """Wait until one of the channels has a message or is closed. Returns False if the deadline comes first."""
    return _poll(channels, select.POLLIN, deadline)


def _poll(channels: Sequence[Channel], event: int, deadline: float) -> bool:
    poll = select.poll()
    for channel in channels:
        poll.register(channel, event)
    while True:
        seconds = max(deadline - time.monotonic(), 0)
        if poll.poll(1000 * min(seconds, _LONGEST_POLL_SECONDS)):
            return True
        if time.monotonic() >= deadline:
            return False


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
