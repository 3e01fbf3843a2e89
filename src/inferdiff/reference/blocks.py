"""Eager attention over a block of queries at a time, so that a pass takes memory in proportion to its length."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from inferdiff.core.errors import NotRun

QUERIES = 256
_QUERIES = ContextVar("queries in a block", default=0)
_ATTENTION = "eager_attention_forward"


@dataclass(frozen=True)
class _Mask:
    """The arguments from which transformers would have built the whole square."""

    build: Callable[..., torch.Tensor | None]
    arguments: dict[str, Any]

    def rows(self, start: int, count: int) -> torch.Tensor | None:
        return self.build(**self.arguments | {"q_length": count, "q_offset": self.arguments["q_offset"] + start})


@contextlib.contextmanager
def in_blocks(model: Any, queries: int) -> Iterator[None]:
    """Run a ``prepared`` model's attention in blocks of so many queries. With zero, it runs whole.

    The model's own attention and masks still do the work. A model that handles its mask itself raises.
    """
    if queries and _ATTENTION not in _source_of(model):
        raise NotRun("this model's attention cannot run in blocks")
    token = _QUERIES.set(queries)
    try:
        yield
    finally:
        _QUERIES.reset(token)


@contextlib.contextmanager
def prepared(model: Any) -> Iterator[None]:
    """Within, each pass of the model decides for itself whether it runs ``in_blocks``."""
    source = _source_of(model)
    if _ATTENTION not in source:
        yield
        return
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as MASKS

    build = MASKS["eager"]
    eager = source[_ATTENTION]

    def attend(*arguments: Any, **more: Any) -> Any:
        return _attend(eager, *arguments, **more) if _QUERIES.get() else eager(*arguments, **more)

    def mask(**arguments: Any) -> Any:
        return _Mask(build, arguments) if _QUERIES.get() else build(**arguments)

    with mock.patch.dict(source, {_ATTENTION: attend}), mock.patch.dict(MASKS._global_mapping, eager=mask):
        yield


def _source_of(model: Any) -> dict[str, Any]:
    return vars(sys.modules[type(model).__module__])


def _attend(
    eager: Callable[..., tuple[torch.Tensor, Any]],
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: _Mask | None,
    **more: Any,
) -> tuple[torch.Tensor, None]:
    queries = _QUERIES.get()
    outputs = []
    for number, block in enumerate(query.split(queries, dim=2)):
        mask = attention_mask.rows(number * queries, block.shape[2]) if attention_mask else None
        seen = slice(None)
        if mask is not None:  # keys that no query of the block sees would only cost time
            visible = (mask == 0).flatten(0, 2).any(dim=0).nonzero()
            seen = slice(int(visible[0]), int(visible[-1]) + 1)
            mask = mask[..., seen]
        output = eager(module, block, key[:, :, seen], value[:, :, seen], attention_mask=mask, **more)[0]
        outputs.append(output)
    return torch.cat(outputs, dim=1), None
