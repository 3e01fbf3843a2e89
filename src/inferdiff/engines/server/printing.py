"""The texts that a server may rightly print for some tokens.

Servers differ in three things: whether they print control tokens, whether they keep a space at the start or beside such
a token, and what they make of bytes that are no character.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from inferdiff.models.chat_spec import BROKEN, ChatSpec

MARKER = re.compile(r"<[^<>\s]+>|\[[A-Z_/@]+\]")
"""llama.cpp takes a token such as ``<|fim_prefix|>`` for a control token, whatever its tokenizer says."""
_Part = int | tuple[str, ...]
"""The texts that a part of a reply may have. A number stands for up to so many characters of any kind."""
_JOINED = 3
"""Further characters, for one that the bytes on both sides of a control token make together."""


def may_be_silent(token: int, spec: ChatSpec) -> bool:
    """Whether a server may take a token for a control token. That includes the ids that only pad a vocabulary."""
    if token in spec.control or token in spec.end_tokens or token >= len(spec.texts):
        return True
    return bool(MARKER.fullmatch(spec.texts[token]))


def reads_as(text: str, tokens: Sequence[int], spec: ChatSpec, *, may_go_on: bool = False) -> bool:
    """Whether a server may print the tokens as this text. With ``may_go_on``, as the start of it."""
    settled = len(tokens)
    while settled and spec.decode(tokens[:settled], control=False).endswith(BROKEN):
        settled -= 1  # a server may hold back each token that leaves a character open
    ends = {0}  # the places in the text at which the parts so far may end
    for part in _parts(tokens[:settled], spec):
        ends = {end for start in ends for end in _ends_of(part, text, start)}
    if may_go_on or settled < len(tokens):
        return bool(ends)
    return len(text) in ends


def _ends_of(part: _Part, text: str, start: int) -> Iterable[int]:
    """The places at which a part may end, if it starts at this place of the text."""
    if isinstance(part, int):
        return range(start, min(start + part, len(text)) + 1)
    return [start + len(way) for way in part if text.startswith(way, start)]


def _parts(tokens: Sequence[int], spec: ChatSpec) -> Iterator[_Part]:
    """In order, the ways to print each part of the tokens."""
    start = 0
    silent_positions = [position for position, token in enumerate(tokens) if may_be_silent(token, spec)]
    for end in (*silent_positions, len(tokens)):
        stretch = spec.decode(tokens[start:end])
        if stretch.startswith(" "):
            yield "", " "
        for piece in re.split(f"({BROKEN}+)", stretch.removeprefix(" ")):
            yield len(piece) + _JOINED if piece.startswith(BROKEN) else (piece,)
        if end < len(tokens):
            yield "", spec.decode([tokens[end]])
        start = end + 1
