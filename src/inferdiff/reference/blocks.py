"""Eager attention over a block of queries at a time, so that a pass takes memory in proportion to its length."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

QUERIES = 256


@dataclass(frozen=True)
class _Mask:
    """The arguments from which transformers would have built the whole square."""

    build: Callable[..., torch.Tensor | None]
    arguments: dict[str, Any]

    def rows(self, start: int, count: int) -> torch.Tensor | None:
        return self.build(**self.arguments | {"q_length": count, "q_offset": self.arguments["q_offset"] + start})


@contextlib.contextmanager
def in_blocks(model: Any, queries: int = QUERIES) -> Iterator[None]:
    """Run the model's attention in blocks of queries.

    The model's own attention and masks still do the work. A model that handles its mask itself raises.
    """
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as MASKS

    source = vars(sys.modules[type(model).__module__])
    build = MASKS["eager"]
    attend = functools.partial(_attend, source["eager_attention_forward"], queries)
    with (
        mock.patch.dict(source, eager_attention_forward=attend),
        mock.patch.dict(MASKS._global_mapping, eager=lambda **arguments: _Mask(build, arguments)),
    ):
        yield


def _attend(
    eager: Callable[..., tuple[torch.Tensor, Any]],
    queries: int,
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: _Mask | None,
    **more: Any,
) -> tuple[torch.Tensor, None]:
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
