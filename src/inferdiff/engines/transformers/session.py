"""A transformers model that keeps whatever its calls leave on it."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Sequence
from typing import Any

from inferdiff.core.errors import Crash
from inferdiff.core.trace import Beam, Greedy, Trace
from inferdiff.engines.sessions import NEW_TOKENS, Session
from inferdiff.engines.transformers.loading import twin


class _Stop(Exception):
    pass


class _Stopper:
    """Both a streamer whose reader goes away, and a logits processor that fails, after two steps."""

    def __init__(self) -> None:
        self._calls = 0

    def __call__(self, tokens: Any, scores: Any = None) -> Any:
        self._calls += 1
        if self._calls > 2:
            raise _Stop
        return scores

    put = __call__


class TransformersSession(Session):
    def __init__(self, engine: Any) -> None:
        """``engine`` is the ``TransformersEngine`` that makes this session."""
        self._engine = copy.copy(engine)
        self._engine.model = twin(engine.model)
        self._engine.forgets = False

    def generate(self, prompt: Sequence[int]) -> list[Trace]:
        return list(self._engine.generate([prompt], Greedy(NEW_TOKENS)))

    def search(self, prompt: Sequence[int], width: int) -> list[Trace]:
        return list(self._engine.search([prompt], Beam(NEW_TOKENS, width=width))[0])

    def set(self, name: str, value: Any) -> None:
        setattr(self._engine.model.generation_config, name, value)

    def abandon(self, prompt: Sequence[int]) -> None:
        self._stopped(prompt, streamer=_Stopper())

    def fail(self, prompt: Sequence[int]) -> None:
        self._stopped(prompt, logits_processor=[_Stopper()])

    def _stopped(self, prompt: Sequence[int], **stopper: Any) -> None:
        with contextlib.suppress(_Stop):
            try:
                self._engine.generate([prompt], Greedy(NEW_TOKENS), **stopper)
            except Crash as crash:
                raise crash.__cause__ if isinstance(crash.__cause__, _Stop) else crash from None
