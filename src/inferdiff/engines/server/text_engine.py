"""A server that takes a prompt only as text, and names tokens by their text."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from inferdiff.core.errors import NotRun
from inferdiff.core.serving import ANY_VOCABULARY, Reply
from inferdiff.core.trace import Greedy, Precision
from inferdiff.engines.server.engine import ServerEngine
from inferdiff.engines.server.piece_completions import PieceCompletions
from inferdiff.engines.server.served import Served
from inferdiff.engines.server.text_completions import TextCompletions


class TextEngine(ServerEngine):
    """Its prompts of token ids are sent as the text that they spell."""

    _completions_class = TextCompletions

    def reuse(self, shared: Sequence[int], endings: Sequence[Sequence[int]], settings: Greedy) -> list[Reply]:
        raise NotRun("the server does not report a use of its cache")


class PieceEngine(TextEngine):
    """A text-only server whose tokenizer is not at hand. Its ids stand for pieces of text, and not for its tokens."""

    _completions_class = PieceCompletions

    def __init__(
        self, served: Served, timeout: float, precision: Precision, vocabulary: int | None, caveat: str | None
    ) -> None:
        super().__init__(served, timeout, precision, ANY_VOCABULARY, caveat)
        if served.context:  # a piece can be several tokens
            self.info = replace(self.info, context=served.context // 2)
