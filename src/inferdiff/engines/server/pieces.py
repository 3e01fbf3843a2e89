"""Ids for the text of a server that takes no token ids, where its tokenizer is not at hand."""

from __future__ import annotations

import re
import threading
from collections.abc import Sequence

from inferdiff.engines.server.key import Key
from inferdiff.models.text import Text
from inferdiff.models.urls import api_key

_PIECE = re.compile(r" ?[^\W\d_]+| ?\d+| ?(?:[^\s\w]|_)+|\s+(?!\S)|\s+")
"""A word, a number, a run of punctuation or white space. Nearly every tokenizer starts a token where these start."""


class Pieces(Text):
    """Gives an id to each piece of text that it meets: a word of a prompt, or a token of a reply."""

    can_encode = True
    reads_prose = True

    def __init__(self) -> None:
        self._ids: dict[str, int] = {}
        self._texts: dict[int, str] = {}
        self._next_id = 0
        self._lock = threading.Lock()
        self._generated_lengths: dict[int, int] = {}
        """By the hash of a prompt with a start of its output: how many tokens that was for the server."""

    def encode_text(self, text: str) -> list[int]:
        return [self.id_of(piece) for piece in _PIECE.findall(text)]

    def decode(self, tokens: Sequence[int]) -> str:
        """The text for a report. The tokens of a reply may spell the API key."""
        return Key(api_key() or "").redact(self.spell(tokens))

    def spell(self, tokens: Sequence[int]) -> str:
        """The text for a request. An id that no piece has stands for its own number from then on."""
        with self._lock:
            return "".join(self._texts.setdefault(int(token), f" {token}") for token in tokens)

    def id_of(self, piece: str) -> int:
        with self._lock:
            if piece not in self._ids:
                while self._next_id in self._texts:
                    self._next_id += 1
                self._ids[piece] = self._next_id
                self._texts[self._next_id] = piece
            return self._ids[piece]

    def note_output(self, prompt: Sequence[int], counted: int, output: Sequence[int]) -> None:
        """Note that a server made this output of a prompt in which it counted so many tokens."""
        for length in range(1, len(output) + 1):
            self._generated_lengths[hash((*prompt, *output[:length]))] = counted + length

    def generated_length(self, tokens: Sequence[int]) -> int | None:
        """The number of tokens that these pieces were when a server generated their end, if it did."""
        return self._generated_lengths.get(hash(tuple(tokens)))


PIECES = Pieces()
"""All servers of a run share it, so that an id means the same text on both sides, and after a restart."""
