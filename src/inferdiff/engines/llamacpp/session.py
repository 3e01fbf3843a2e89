"""A ``Llama`` that is kept between calls, with its cache and its record of the tokens in it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from inferdiff.core.failures import engine_call
from inferdiff.core.trace import Greedy, Trace
from inferdiff.engines.sessions import NEW_TOKENS, Session

CONTEXT = 256
BATCH = 128


class LlamaCppSession(Session):
    def __init__(self, llama: Any, greedy: Callable[..., Trace]) -> None:
        self._llama = llama
        self._greedy = greedy
        self._penalty = 1.0
        self._streams: list[Any] = []

    def generate(self, prompt: Sequence[int]) -> list[Trace]:
        return [self._greedy(prompt, Greedy(NEW_TOKENS), self._penalty)]

    def set(self, name: str, value: Any) -> None:
        if name == "repeat_penalty":
            self._penalty = value
        else:
            setattr(self._llama, name, value)

    def abandon(self, prompt: Sequence[int]) -> None:
        stream = self._llama.generate(list(prompt), temp=0.0)
        self._streams.append(stream)
        with engine_call("Streaming"):
            next(stream)
            next(stream)

    def fail(self, prompt: Sequence[int]) -> None:
        """Send a prompt past the context, which fails with the cache half filled."""
        batch = self._llama.n_batch
        self._llama.n_batch = BATCH
        with contextlib.suppress(RuntimeError, ValueError):
            next(self._llama.generate(list(prompt) * (CONTEXT // len(prompt) + 1), temp=0.0))
        self._llama.n_batch = batch

    def reset(self) -> None:
        self._llama.reset()
        self._llama.n_batch = BATCH
        self._penalty = 1.0

    def close(self) -> None:
        self._llama.close()
