"""From the right and wrong replies of a long run: whether a fault began on the way, or strikes now and then."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

_CHANCE = 1e-3
"""A fault began on the way if, at its later rate, so long a clean start would be this unlikely."""
_ENOUGH_WRONG = 6
_ENOUGH_AFTER = 24


@dataclass(frozen=True)
class Drift:
    first: int
    """The index of the first wrong reply."""
    wrong: int
    judged: int
    """The replies from the first wrong one on, if the fault began there, and else all."""
    began_later: bool


def drift_of(are_wrong: Sequence[bool]) -> Drift | None:
    if True not in are_wrong:
        return None
    first = are_wrong.index(True)
    wrong = sum(are_wrong)
    after = len(are_wrong) - first - 1
    # The first wrong reply only marks the place, so it does not count towards the rate. A few replies overrate it.
    later_rate = (wrong - 1) / (after + _ENOUGH_AFTER / 2)
    began_later = (1 - later_rate) ** first < _CHANCE
    return Drift(first, wrong, after + 1 if began_later else len(are_wrong), began_later)


def is_described(are_wrong: Sequence[bool]) -> bool:
    """Whether further replies would tell little more of the fault."""
    return sum(are_wrong) >= _ENOUGH_WRONG and len(are_wrong) - are_wrong.index(True) > _ENOUGH_AFTER
