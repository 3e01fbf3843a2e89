"""The API key, and how to find it in a server's words: whole, in part, masked, escaped, encoded or split."""

from __future__ import annotations

import base64
import functools
import html
import json
import re
from collections.abc import Container, Iterator
from urllib.parse import quote

from inferdiff.core.secrets import HIDDEN

Span = tuple[int, int]
"""The start and the end of a part of a text."""
_TELLING = 8
"""So many letters and digits of the key in a row are no chance."""
_SHORTEST = 4
"""Runs of so many count only beside other signs of the key."""
_CHARACTER = re.compile(
    r"(?:\\+u00|\\+x|%(?:25)*)(?P<hex>[0-9A-Fa-f]{2})|(?P<entity>&#?\w{2,6};)|\\+[nrt]|[A-Za-z0-9]", re.ASCII
)
"""A letter or digit, or an escape that may stand for one: of JSON, a URL or HTML."""
_MASK = r"\W{0,3}(?:[*#\u2022\u2026]|\.\.|[xX]{3})\W{0,3}"
"""What a server puts in place of the middle of a key."""

_IN_GROUPS = ((base64.b64encode, 3), (base64.b32encode, 5))
"""Encodings, each with the bytes in one of its groups. What comes before the key decides its place in a group."""
_SHORTEST_ENCODED = 6
_ENCODED_WORD = re.compile(r"[\w+/=%\\-]+", re.ASCII)


class Key:
    """Finds an API key in a text. Only letters and digits are compared, so what stands between them does not matter."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._literal_forms = []
        if key:
            self._literal_forms = [key, json.dumps(key)[1:-1], repr(key)[1:-1], quote(key), quote(key, safe="")]
        self._letters, _ = _letters_of(key)
        self._encoded_runs = _encoded_runs(key.encode()) if key else {}
        self.redact_token = functools.lru_cache(maxsize=1 << 16)(self.redact)
        """The same for the text of one token. A sampled reply lists a thousand, and most have come before."""

    def redact(self, text: str) -> str:
        """The text with ``HIDDEN`` in place of each echo of the key."""
        text = _with_spans_hidden(text, self._encoded_echoes(text))
        if len(self._letters) >= _TELLING:
            return _with_spans_hidden(text, self._plain_echoes(text))
        # A part of a shorter key is a part of too many words, so only the whole key is hidden.
        for form in self._literal_forms:
            text = text.replace(form, HIDDEN)
        return text

    def is_mostly_in(self, text: str) -> bool:
        """Whether a text gives the key away. A key that a person made up may well share a word with a model's name."""
        if self._encoded_echoes(text):
            return True
        size = len(self._letters)
        if size < _TELLING:
            return False
        enough = min(size, max(2 * _TELLING, size // 2))
        letters, _ = _letters_of(text)
        return self._count_shared(letters) >= enough

    def _encoded_echoes(self, text: str) -> list[Span]:
        """Where the key is, in one of the encodings. The whole word counts, since its other letters may hold bits."""
        if not self._encoded_runs:
            return []
        letters, places = _letters_of(text)
        echoes = []
        for size, runs in self._encoded_runs.items():
            echoes += _spans_of_runs(letters, places, size, runs)
        if not echoes:
            return []
        words = [match.span() for match in _ENCODED_WORD.finditer(text)]
        return echoes + [word for word in words if any(_overlap(word, echo) for echo in echoes)]

    def _plain_echoes(self, text: str) -> list[Span]:
        """Where the key or a part of it is, not encoded."""
        letters, places = _letters_of(text)
        echoes = _spans_of_runs(letters, places, _TELLING, self._letters)
        echoes += self._echoes_of_its_ends(text)
        holds_most_of_the_key = 2 * self._count_shared(letters) > len(self._letters)
        if echoes or holds_most_of_the_key:
            echoes += _spans_of_runs(letters, places, _SHORTEST, self._letters)
        return echoes

    def _echoes_of_its_ends(self, text: str) -> Iterator[Span]:
        """Where the key's start or end is: next to a mask, as in ``sk-ab...yz``, or alone if it is no ordinary word."""
        for size in range(2, min(len(self._key), 2 * _TELLING)):
            start = self._key[:size]
            end = self._key[-size:]
            patterns = [rf"(?<![A-Za-z0-9])({re.escape(start)}){_MASK}", rf"{_MASK}({re.escape(end)})(?![A-Za-z0-9])"]
            for part in (start, end):
                is_a_word = re.fullmatch("[A-Z]?[a-z]+", part)
                if size >= _SHORTEST and not is_a_word:
                    patterns.append(rf"(?<![A-Za-z0-9])({re.escape(part)})(?![A-Za-z0-9])")
            for pattern in patterns:
                yield from (match.span(1) for match in re.finditer(pattern, text))

    def _count_shared(self, letters: str) -> int:
        """How many of the key's letters are among these, in runs of at least ``_SHORTEST``."""
        shared: set[int] = set()
        for start in range(len(self._letters) - _SHORTEST + 1):
            if self._letters[start : start + _SHORTEST] in letters:
                shared.update(range(start, start + _SHORTEST))
        return len(shared)


def _spans_of_runs(letters: str, places: list[Span], size: int, wanted: Container[str]) -> list[Span]:
    """Where a text has a run of ``size`` letters that is in ``wanted``. See ``_letters_of`` for the first two."""
    starts = [start for start in range(len(letters) - size + 1) if letters[start : start + size] in wanted]
    return [(places[start][0], places[start + size - 1][1]) for start in starts]


def _overlap(one: Span, other: Span) -> bool:
    return one[0] < other[1] and other[0] < one[1]


def _with_spans_hidden(text: str, spans: list[Span]) -> str:
    parts: list[str] = []
    done = 0
    for start, end in sorted(spans):
        if start > done or not parts:
            parts += [text[done:start], HIDDEN]
        done = max(done, end)
    return "".join([*parts, text[done:]])


def _encoded_forms(data: bytes) -> Iterator[bytes]:
    """The data in each encoding and at each place in a group, without the characters that its neighbours change."""
    for encode, group in _IN_GROUPS:
        for offset in range(group):
            between_zeros = encode(b"\0" * offset + data + b"\0" * group)
            between_ones = encode(b"\xff" * offset + data + b"\xff" * group)
            unchanged = bytes(one for one, other in zip(between_zeros, between_ones, strict=True) if one == other)
            yield unchanged.rstrip(b"=")
    yield data.hex().encode()
    yield str(list(data)).encode()


def _encoded_runs(key: bytes) -> dict[int, set[str]]:
    """By their length, the runs of letters that stand for ``_TELLING`` characters of the key, or for all of it."""
    once = list(_encoded_forms(key))
    twice = [form for encoded in once for form in _encoded_forms(encoded)]  # as in a token that holds a Basic header
    runs: dict[int, set[str]] = {}
    for form in once + twice:
        letters, _ = _letters_of(form.decode())
        size = min(len(letters), len(letters) * _TELLING // len(key))
        if size >= _SHORTEST_ENCODED:
            starts = range(len(letters) - size + 1)
            runs.setdefault(size, set()).update(letters[start : start + size] for start in starts)
    return runs


def _letters_of(text: str) -> tuple[str, list[Span]]:
    """A text's letters and digits, unescaped and in lower case, and where each of them stands."""
    letters = []
    places = []
    for match in _CHARACTER.finditer(text):
        char = chr(int(match["hex"], 16)) if match["hex"] else html.unescape(match[0])
        if len(char) == 1 and char.isascii() and char.isalnum():
            letters.append(char.lower())
            places.append(match.span())
    return "".join(letters), places
