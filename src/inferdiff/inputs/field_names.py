"""The names of a prompt file's columns and keys."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence

from inferdiff.core.words import some

Ranks = Sequence[Sequence[str]]
"""Plain names under which a prompt may stand. Those of an earlier rank win."""

_USUAL = ("text", "input", "question", "instruction")
COLUMNS: Ranks = (("prompt",), _USUAL, ("message", "conversation"), ("query",))
KEYS: Ranks = (("prompt", "message"), _USUAL, ("conversation",), ("query",))

_LONGEST, _MOST_LISTED = 40, 40


def plain_name(name: str) -> str:
    """A header or key without case, padding, punctuation or a plural."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold()).removesuffix("s")


def best_names(names: Iterable[str], ranks: Ranks) -> list[str]:
    """Those of the first rank that has any."""
    plain = [(name, plain_name(name)) for name in names if name]
    return next(filter(None, ([name for name, each in plain if each in rank] for rank in ranks)), [])


def quoted(name: str) -> str:
    return repr(name if len(name) <= _LONGEST else f"{name[:_LONGEST]}...")


def listed(names: Iterable[str]) -> str:
    return some([quoted(name) for name in names], _MOST_LISTED)
