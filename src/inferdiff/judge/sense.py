"""What any language model does with plain English, from the smallest up.

``benchmarks/plain_sense.py`` measures what healthy and broken models reach; docs/reference/measurements.md has that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from inferdiff.judge.repetition import measure_repetition

LISTED_SHARE = 0.35
"""Language models have at least this share of the next tokens among their five likeliest. The five commonest words of
English alone get about a fifth."""
CHOSEN_SHARE = 0.15
"""The same for a server that lists only its likeliest token."""
_PLAINLY_LANGUAGE = 1.4
_PLAINLY_NOISE = 0.3
"""Beyond these multiples of the least share, further passages would change nothing."""
_COPIES = 0.5
"""A model that recalls this share of a list in a short context can copy."""
_KEPT = 0.75
_LOST = 0.25
"""Recall is abrupt if it falls from ``_KEPT`` to ``_LOST``, as shares of a short context's, within ``_NEAR``."""
_NEAR = 1.15
"""A factor on the length of the context, to each side of where half of the recall is gone."""
_LIST_LENGTH = 48
"""A context that is cut loses a list word by word, over about so many tokens at most."""
_STUTTER = 24
_STUTTERED_TOKENS = 2


@dataclass(frozen=True)
class Foresight:
    """How often the actual next token was among those that a model listed as the likeliest."""

    hits: int = 0
    positions: int = 0
    most_listed: int = 0

    def after(self, tokens: Sequence[int], rows: Sequence[Mapping[int, float]]) -> Foresight:
        """The counts with these further positions. A score that is not finite is a miss, and so is an empty row.

        An empty row after the likeliest token does not count: some servers cannot be sent their own output.
        """
        hits = positions = 0
        follows_own_output = False
        for token, row in zip(tokens, rows, strict=True):
            hits += math.isfinite(row.get(token, math.nan))
            positions += bool(row) or not follows_own_output
            follows_own_output = token in row and row[token] == max(row.values())
        return Foresight(self.hits + hits, self.positions + positions, max(self.most_listed, *map(len, rows)))

    @property
    def share(self) -> float:
        return self.hits / max(self.positions, 1)

    @property
    def least(self) -> float:
        """The lowest share that counts as language."""
        return CHOSEN_SHARE if self.most_listed == 1 else LISTED_SHARE

    @property
    def is_language(self) -> bool:
        return self.share >= self.least

    @property
    def is_beyond_doubt(self) -> bool:
        return not _PLAINLY_NOISE * self.least < self.share < _PLAINLY_LANGUAGE * self.least

    @property
    def place(self) -> str:
        """What counts as a hit, in words."""
        return "the model's likeliest" if self.most_listed == 1 else "among the model's five likeliest"

    def __str__(self) -> str:
        return f"{self.share:.0%} of {self.positions:,} positions"


@dataclass(frozen=True)
class Reach:
    """How far back a model recalls."""

    kept: int
    """The longest context in which it has at least half of the recall of a short one."""
    lost: int | None = None
    """The shortest in which it has not."""
    is_abrupt: bool = False


def reach_of(recall: Callable[[int], float], shortest: int, longest: int) -> Reach | None:
    """The length at which half of the recall is gone, and whether it goes all at once. ``None`` if it never copies."""
    if recall(longest) >= _COPIES:
        return Reach(longest)
    best = recall(shortest)
    if best < _COPIES:
        return None
    if 2 * recall(longest) >= best:
        return Reach(longest)
    kept, lost = shortest, longest
    while lost - kept > max(_LIST_LENGTH, kept // 20):
        middle = (kept + lost) // 2
        if 2 * recall(middle) >= best:
            kept = middle
        else:
            lost = middle
    before = max(shortest, min(int(kept / _NEAR), kept - _LIST_LENGTH))
    beyond = min(longest, max(int(lost * _NEAR), lost + _LIST_LENGTH))
    return Reach(kept, lost, recall(before) >= _KEPT * best and recall(beyond) <= _LOST * best)


def stutters(tokens: Sequence[int]) -> bool:
    """Whether an output ends in a long run of one or two tokens."""
    return len(tokens) >= _STUTTER and len(set(tokens[-_STUTTER:])) <= _STUTTERED_TOKENS


def loops(text: str) -> bool:
    """Whether a text repeats one character or phrase, or is nothing but white space."""
    return bool({"loop", "character run", "empty"} & set(measure_repetition(text).flags))
