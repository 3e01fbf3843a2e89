"""Record the forward passes of one call: proof of how the engine fed its tokens, and the routing of each token."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from inferdiff.core.trace import Ints
from inferdiff.engines.transformers import releases
from inferdiff.engines.transformers.routing import Routers


@dataclass(frozen=True)
class Pass:
    """One forward pass over ``rows`` sequences, each with ``length`` new tokens from the position ``start`` on."""

    rows: int
    start: int
    length: int
    first_router: int
    """How many choices the routers had made before it."""


class Passes:
    def __init__(self, model: Any, *, rewinds: bool = False) -> None:
        """``rewinds`` says that the cache may be cropped between passes, as it is after a rejected draft."""
        self._model = model
        self._rewinds = rewinds
        self._routers = Routers()
        self.seen: list[Pass] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with self._model.register_forward_pre_hook(self._note, with_kwargs=True), self._routers.watching(self._model):
            yield

    def _note(self, model: Any, args: Any, kwargs: dict[str, Any]) -> None:
        rows, length = kwargs["decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"].shape
        start = self.seen[-1].start + self.seen[-1].length if self.seen else 0
        if self._rewinds and self._routers.chosen:
            start = releases.cached_length(releases.cache_in(kwargs))
        self.seen.append(Pass(rows, start, length, len(self._routers.chosen)))

    def routes(self, rows: Sequence[int], padding: int, length: int) -> tuple[Ints, ...] | None:
        """The routers' choices for a sequence that was in ``rows[i]`` of the batch during pass ``i``."""
        chosen = self._routers.chosen
        if not chosen:
            return None
        count = len(chosen) // len(self.seen)
        regular = all(forward.first_router == index * count for index, forward in enumerate(self.seen))
        if not regular or self._model.config.is_encoder_decoder:
            return None
        routes = []
        for router in range(count):
            parts: Ints | None = None
            for forward, row in zip(self.seen, rows, strict=False):
                choice = chosen[forward.first_router + router]
                if len(choice) % (forward.rows * forward.length):
                    return None
                part = choice.reshape(forward.rows, forward.length, -1)[row].cpu().numpy()
                parts = part if parts is None else np.concatenate([parts[: forward.start], part])
            assert parts is not None
            routes.append(parts[padding : padding + length])
        return tuple(routes)
