"""The unquantized model, run as its users run it. The loss of a quantization is measured against it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.trace import Floats, Greedy, Tokens
from inferdiff.engines.transformers.engine import TransformersEngine
from inferdiff.models import memory
from inferdiff.models.files import ModelFiles


class OriginalModel:
    """A checkpoint in transformers, with its layers on disk if it does not fit. Its failures are never findings."""

    def __init__(self, files: ModelFiles, device: str, dtype: str) -> None:
        self._engine = _MaybeOffloaded(files, device, dtype)

    def logits(self, tokens: Tokens, count: int) -> Floats:
        """The logits for the last ``count`` of these tokens."""
        with _without_findings():
            logits = self._engine.prefill(tokens[:-1], count, None).logits
        assert logits is not None
        return logits

    def continuation(self, prompt: Tokens, new_tokens: int) -> Tokens:
        """Its greedy output."""
        with _without_findings():
            return self._engine.generate([prompt], Greedy(new_tokens))[0].tokens


class _MaybeOffloaded(TransformersEngine):
    def __init__(self, files: ModelFiles, device: str, dtype: str) -> None:
        if scratch := memory.offload_folder(files.parameters, device, dtype):
            from inferdiff.reference.offloading import load_offloaded  # late: it imports accelerate

            self._adopt(load_offloaded(files.folder, device, dtype, scratch), dtype)
        else:
            super().__init__(files.folder, device, dtype)


@contextlib.contextmanager
def _without_findings() -> Iterator[None]:
    try:
        yield
    except Finding as crash:
        raise NotRun(f"the original failed: {crash.reason}") from crash
