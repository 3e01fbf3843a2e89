"""What ``assert_agree`` returns, and the error by which it says that it has no verdict."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Agreement:
    """What a comparison that passed has shown. A later release may add fields."""

    positions: int
    """How many positions were compared."""
    multiple: float
    """The largest error, as a multiple of the noise floor."""
    sensitivity: float
    """The smallest error in the logits that would have failed the comparison, had most positions had it."""
    notes: tuple[str, ...] = ()
    """Sentences on what was left out, and why."""


class NotCompared(Exception):
    """Nothing, or too little, could be compared. It is no ``AssertionError``: nothing was seen to differ."""
