"""Split a pass at the output layer: first run the modules that hold the layers, and later the rest.

The second half is the model's own ``forward`` again, in which those modules return what they gave before. So whatever
an architecture does to its logits, such as a soft cap, needs no code here.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch


class _ReachedTheOutputLayer(Exception):
    pass


@dataclass
class _Half:
    outputs: list[Any] = field(default_factory=list)
    is_first: bool = True
    is_inside: bool = False


_HALF: ContextVar[_Half | None] = ContextVar("half of a pass", default=None)


def split(model: Any, layers: Iterable[str]) -> None:
    """Prepare a model whose layers have these names. Outside of the two halves, it runs as before."""
    owners = {name.rsplit(".", steps)[0] for name in layers for steps in range(1, name.count(".") + 1)}
    for module in map(model.get_submodule, owners):
        if not isinstance(module, torch.nn.ModuleList):
            module.forward = _Body(module)
    if (head := model.get_output_embeddings()) is not None:
        head.register_forward_pre_hook(_end_the_first_half)


@contextlib.contextmanager
def first_half() -> Iterator[list[Any]]:
    """Within, a pass ends before its output layer. It gives the list that the bodies' outputs go into."""
    half = _Half()
    with _within(half), contextlib.suppress(_ReachedTheOutputLayer):
        yield half.outputs


def second_half(outputs: Iterable[Any]) -> contextlib.AbstractContextManager[None]:
    return _within(_Half(list(outputs), is_first=False))


@contextlib.contextmanager
def _within(half: _Half) -> Iterator[None]:
    token = _HALF.set(half)
    try:
        yield
    finally:
        _HALF.reset(token)


class _Body:
    def __init__(self, module: Any) -> None:
        self._module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        half = _HALF.get()
        if half is None or half.is_inside:
            return type(self._module).forward(self._module, *args, **kwargs)
        if not half.is_first:
            return half.outputs.pop(0)
        half.is_inside = True
        half.outputs.append(self(*args, **kwargs))
        half.is_inside = False
        return half.outputs[-1]


def _end_the_first_half(*_: object) -> None:
    half = _HALF.get()
    if half and half.is_first and not half.is_inside:
        raise _ReachedTheOutputLayer
