"""What the public functions return, and the error by which they say that they have no verdict."""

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
    """Sentences on what was left out, and why. For a server, also on its reference and on what its flags cost."""


@dataclass(frozen=True, kw_only=True)
class Figure:
    """One measured figure of a loss, with its confidence interval."""

    value: float
    low: float | None
    high: float | None
    """The ends of the 95% interval. Fewer than 8 windows give none."""


@dataclass(frozen=True, kw_only=True)
class Loss:
    """What a lossy model costs against its original. A later release may add fields."""

    kl: Figure
    """The mean KL divergence from the original."""
    kl99: Figure
    """The 99th percentile of that divergence."""
    flips: Figure
    """The share of positions whose likeliest token is another one."""
    perplexity: Figure
    """The perplexity, as a multiple of the original's."""
    positions: int


class NotCompared(Exception):
    """Nothing, or too little, could be compared. It is no ``AssertionError``: nothing was seen to differ."""
