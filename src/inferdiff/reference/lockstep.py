"""Take many calls of a model through its layers together, so that each layer is loaded once for all of them.

Each call runs as a greenlet, and pauses where it needs weights that are not loaded. That takes no code for any
architecture. When all have paused, those that wait for the earliest weights go on.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import greenlet
import torch
from torch import overrides

T = TypeVar("T")
Stop = tuple[int, ...]
"""A place in a model at which calls wait. Stops sort in the order in which a pass reaches them."""


class _Call(greenlet.greenlet):
    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__(function)
        self.gr_context = contextvars.copy_context()


def together(calls: Sequence[Callable[[], T]], on_stop: Callable[[Stop], None] = lambda stop: None) -> list[T]:
    """The result of each call. At every stop, they go on in this order. An error of one ends all."""
    started = [_Call(call) for call in calls]
    results: dict[int, T] = {}
    waiting: dict[Stop, list[int]] = defaultdict(list)

    def go_on(index: int) -> None:
        answer = started[index].switch()
        if started[index].dead:
            results[index] = answer
        else:
            waiting[answer].append(index)

    try:
        with torch.no_grad():
            for index in range(len(started)):
                go_on(index)
            while waiting:
                stop = min(waiting)
                on_stop(stop)
                for index in sorted(waiting.pop(stop)):
                    go_on(index)
    finally:
        with torch.no_grad():
            for call in filter(None, started):  # those that are still under way
                call.throw()
    return [results[index] for index in range(len(started))]


def wait_at(stop: Stop) -> None:
    """Pause until no call has an earlier stop to pass. Outside of ``together``, it returns at once."""
    call = greenlet.getcurrent()
    if isinstance(call, _Call):
        assert call.parent is not None
        with torch_as_usual():
            call.parent.switch(stop)


@contextlib.contextmanager
def torch_as_usual() -> Iterator[None]:
    """Set aside what a pass has changed for its whole thread: torch's function modes, and its default dtype."""
    modes = [overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(dtype)
        for mode in reversed(modes):
            overrides._push_mode(mode)
