"""The unquantized model, run as its users run it. The loss of a quantization is measured against it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.failures import within_memory
from inferdiff.core.trace import Floats, Greedy, Tokens
from inferdiff.engines.transformers.engine import TransformersEngine
from inferdiff.inputs.corpus import Window
from inferdiff.models import memory
from inferdiff.models.checkpoint_source import checkpoint_source
from inferdiff.models.files import ModelFiles
from inferdiff.reference.passes import Pass
from inferdiff.reference.sweeps import StreamedReference


class OriginalModel(Protocol):
    """A checkpoint in transformers. Its failures are never findings."""

    is_streamed: bool

    def ready(self, windows: Iterable[Window]) -> Iterator[Window]:
        """The same windows, each at a time when its ``logits`` need no further reading of the layers."""

    def logits(self, window: Window) -> Floats:
        """The logits for the window's scored tokens."""

    def continuations(self, prompts: Sequence[Tokens], new_tokens: int) -> list[Tokens]:
        """The greedy output for each prompt."""


def open_original(files: ModelFiles, device: str, dtype: str, cap: int | None) -> OriginalModel:
    """The model in memory if it fits there, and else streamed. ``cap`` is that of ``--memory``."""
    room = memory.room_for_reference(files.parameters, device, dtype, cap)
    if memory.must_stream(files.parameters, dtype, room):
        source = checkpoint_source(files.folder)
        source.check()
        return _Streamed(source, device, dtype, room)
    return _Loaded(TransformersEngine(files.folder, device, dtype))


class _Loaded:
    is_streamed = False

    def __init__(self, engine: TransformersEngine) -> None:
        self._engine = engine

    def ready(self, windows: Iterable[Window]) -> Iterator[Window]:
        return iter(windows)

    def logits(self, window: Window) -> Floats:
        with _without_findings():
            logits = self._engine.prefill(window.tokens[:-1], window.scored, None).logits
        assert logits is not None
        return logits

    def continuations(self, prompts: Sequence[Tokens], new_tokens: int) -> list[Tokens]:
        with _without_findings():
            return [self._engine.generate([prompt], Greedy(new_tokens))[0].tokens for prompt in prompts]


class _Streamed(StreamedReference):
    """One sweep takes as many windows as there is room for, or one more token of every prompt."""

    is_streamed = True

    def ready(self, windows: Iterable[Window]) -> Iterator[Window]:
        window_of: dict[Pass, Window] = {}

        def passes() -> Iterator[Pass]:
            for window in windows:
                one = self._plain_pass(window.tokens[:-1], window.scored)
                window_of[one] = window
                yield one

        for batch in self._sizes.batches(passes()):
            self._have_run(batch)
            yield from map(window_of.pop, batch)
            self.forget()

    @within_memory("the original")
    def logits(self, window: Window) -> Floats:
        [scored] = self._run(self._plain_pass(window.tokens[:-1], window.scored))
        return scored.logits[0].float().cpu().numpy()

    @within_memory("the original")
    def continuations(self, prompts: Sequence[Tokens], new_tokens: int) -> list[Tokens]:
        rows = list(prompts)
        for _ in range(new_tokens):
            scored = self._run(*(self._plain_pass(row, 1) for row in rows))
            rows = [(*row, int(last.logits.argmax())) for row, last in zip(rows, scored, strict=True)]
            self.forget()
        return [row[-new_tokens:] for row in rows]

    def _plain_pass(self, tokens: Tokens, count: int) -> Pass:
        return Pass(tuple(tokens), ((),), count, self._own_precision)


@contextlib.contextmanager
def _without_findings() -> Iterator[None]:
    try:
        yield
    except Finding as crash:
        raise NotRun(f"the original failed: {crash.reason}") from crash
