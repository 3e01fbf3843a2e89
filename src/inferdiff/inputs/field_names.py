"""Which column or key of a prompt file holds the prompt, and how a message shows such names."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence

from inferdiff.core.words import some

Ranks = Sequence[Sequence[str]]
"""Groups of the names under which a prompt may stand, as ``plain_name`` spells them. An earlier group wins."""

_USUAL = ("text", "input", "question", "instruction")
COLUMNS: Ranks = (("prompt",), _USUAL, ("message", "conversation"), ("query",))
KEYS: Ranks = (("prompt", "message"), _USUAL, ("conversation",), ("query",))

_LONGEST_NAME = 40
_MOST_LISTED = 40


def plain_name(name: str) -> str:
    """A header or key without case, padding, punctuation or a plural."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold()).removesuffix("s")


def best_names(names: Iterable[str], ranks: Ranks) -> list[str]:
    """The names that are in the first group of ``ranks`` that has any of them."""
    spellings = [(name, plain_name(name)) for name in names if name]
    for rank in ranks:
        if matching := [name for name, plain in spellings if plain in rank]:
            return matching
    return []


def quoted(name: str) -> str:
    """A name for a message, in quotes and cut short."""
    return repr(name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}...")


def listed(names: Iterable[str]) -> str:
    """Names for a message. Of many, only the first are shown."""
    return some([quoted(name) for name in names], _MOST_LISTED)
