"""A CTranslate2 model that is kept between calls, with its cache of static prompts."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from inferdiff.core.errors import Crash
from inferdiff.core.interfaces import Engine
from inferdiff.core.trace import Beam, Greedy, Trace
from inferdiff.engines.ctranslate2.refusals import refusable
from inferdiff.engines.ctranslate2.runtime import Runtime
from inferdiff.engines.sessions import NEW_TOKENS, Session


class CTranslate2Session(Session):
    def __init__(self, engine: Engine, runtime: Runtime) -> None:
        self._engine = engine
        self._runtime = runtime

    def generate(self, prompt: Sequence[int]) -> list[Trace]:
        return self._engine.generate([prompt], Greedy(NEW_TOKENS))

    def search(self, prompt: Sequence[int], width: int) -> list[Trace]:
        return self._engine.search([prompt], Beam(NEW_TOKENS, width=width))[0]

    def set(self, name: str, value: Any) -> None:
        self._runtime.options[name] = self._runtime.words(value) if name == "static_prompt" else value

    def abandon(self, prompt: Sequence[int]) -> None:
        folder = self._runtime.folder
        length = {"max_decoding_length" if folder.encoder_decoder else "max_length": 4 * NEW_TOKENS}
        with refusable("generate_tokens"):
            stream = self._runtime.model.generate_tokens([folder.source[token] for token in prompt], **length)
            next(stream, None)
            stream.close()

    def fail(self, prompt: Sequence[int]) -> None:
        with contextlib.suppress(Crash):
            self._runtime.decode("", [prompt], (), NEW_TOKENS, beam_size=0)

    def reset(self) -> None:
        self._runtime.options.clear()
        with refusable("Unloading and loading"):
            self._runtime.model.unload_model()
            self._runtime.model.load_model()
