"""The text of a file that has no original, by the engine's own tokenizer."""

from __future__ import annotations

from collections.abc import Sequence

from inferdiff.core.interfaces import Tokenizer
from inferdiff.models.text import Messages, Text


class EngineText(Text):
    can_encode = reads_prose = True

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.control_ids = frozenset(tokenizer.info.control_ids)
        self.control_tokens = tuple(tokenizer.stream([[token] for token in tokenizer.info.control_ids]))

    def encode(self, prompt: str | Messages) -> list[int]:
        if isinstance(prompt, str) or not self._tokenizer.info.has_chat_template:
            return super().encode(prompt)
        return self._tokenizer.chat(prompt)

    def encode_text(self, text: str) -> list[int]:
        return [int(token) for token in self._tokenizer.encode([text], framed=True)[0]]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.stream([list(tokens)])[0]
