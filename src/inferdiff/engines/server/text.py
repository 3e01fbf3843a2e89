"""The text of a server that has no checkpoint beside it, by the server's own tokenizer."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from inferdiff.core.errors import NotRun
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.dialects import dialect_of
from inferdiff.engines.server.served import Served
from inferdiff.models.text import Text


class ServerText(Text):
    can_encode = reads_prose = True

    def __init__(self, served: Served, timeout: float) -> None:
        self._served = served
        self._client = Client(served.root, timeout)
        self._decoded = functools.lru_cache(maxsize=4096)(self._decode)

    def encode_text(self, text: str) -> list[int]:
        given = dialect_of(self._served).to_tokenize(text)
        tokens = self._client.optional("/tokenize", {"model": self._served.model, **given}).get("tokens")
        if not isinstance(tokens, list) or not all(type(token) is int and 0 <= token < 1 << 31 for token in tokens):
            raise NotRun("the server does not tokenize")
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return self._decoded(tuple(map(int, tokens))) if len(tokens) else ""

    def _decode(self, tokens: tuple[int, ...]) -> str:
        said = self._client.optional("/detokenize", {"model": self._served.model, "tokens": tokens})
        text = next((said[name] for name in ("content", "prompt", "text") if isinstance(said.get(name), str)), None)
        return super().decode(tokens) if text is None else self._client.key.hidden_in(text)


def text_of_server(served: Served, timeout: float) -> Text:
    text = ServerText(served, timeout)
    try:
        return text if text.encode_text("Hello, world") else Text()
    except NotRun:
        return Text()
