"""A server that takes a prompt only as text, and names tokens by their text."""

from __future__ import annotations

from collections.abc import Sequence

from inferdiff.core.errors import NotRun
from inferdiff.core.serving import Reply
from inferdiff.core.trace import Greedy
from inferdiff.engines.server.engine import ServerEngine
from inferdiff.engines.server.text_completions import TextCompletions


class TextEngine(ServerEngine):
    """Its prompts of token ids are sent as the text that they spell."""

    _completions_class = TextCompletions

    def reuse(self, shared: Sequence[int], endings: Sequence[Sequence[int]], settings: Greedy) -> list[Reply]:
        raise NotRun("the server does not report a use of its cache")
