"""The text of a server that has no checkpoint beside it, by the server's own tokenizer."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from inferdiff.core.errors import NotRun
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.dialects import dialect_of
from inferdiff.engines.server.pieces import PIECES
from inferdiff.engines.server.served import Served, as_token_ids
from inferdiff.models.text import Text


class ServerText(Text):
    """Encodes and decodes through the server's /tokenize and /detokenize."""

    can_encode = True
    reads_prose = True

    def __init__(self, served: Served, timeout: float) -> None:
        self._served = served
        self._client = Client(served.root, timeout)
        self._decoded = functools.lru_cache(maxsize=4096)(self._decode)

    def encode_text(self, text: str) -> list[int]:
        fields = dialect_of(self._served).tokenize_fields(text)
        reply = self._client.optional_object("/tokenize", {"model": self._served.model, **fields})
        tokens = as_token_ids(reply.get("tokens"))
        if tokens is None:
            raise NotRun("the server does not tokenize")
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return self._decoded(tuple(map(int, tokens))) if len(tokens) else ""

    def _decode(self, tokens: tuple[int, ...]) -> str:
        reply = self._client.optional_object("/detokenize", {"model": self._served.model, "tokens": tokens})
        for field in ("content", "prompt", "text"):  # each kind of server has its own name for it
            if isinstance(reply.get(field), str):
                return self._client.key.redact(reply[field])
        return super().decode(tokens)


def text_of_server(served: Served, timeout: float) -> Text:
    """The server's tokenizer, or pieces of text if it takes no ids, or else a ``Text`` that knows no text."""
    if served.without_ids:
        return PIECES
    text = ServerText(served, timeout)
    try:
        return text if text.encode_text("Hello, world") else Text()
    except NotRun:
        return Text()
