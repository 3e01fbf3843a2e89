"""How far an error points in a given direction. Rounding is mostly noise, and a wrong setting is a bias.

Errors and directions are in multiples of the noise floor, with one row for each position. A few positions are far
noisier than the rest, so both are clipped. A sequence's positions are not independent, so intervals come from groups.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from inferdiff.core.trace import Floats, Ints

_CLIP = 3.0
"""Errors count in full up to this many times their typical size."""
_LEVERAGE = 95
"""Directions count in full up to this percentile of their size."""
_ROUNDS = 25


@dataclass(frozen=True)
class Slope:
    """How much of a direction an error holds, with the uncertainty of that estimate."""

    value: float
    error: float
    """The standard error. It is infinite where the direction moves no score."""
    groups: int

    def reach(self, z: float) -> float:
        """Half of the interval that is missed as rarely as a normal variable lies ``z`` deviations from its mean."""
        degrees = self.groups - 1
        if degrees < 3:
            return math.inf
        # Gleason's approximation to the quantiles of Student's t.
        return self.error * math.sqrt(degrees * math.expm1(z * z * (degrees - 1.5) / (degrees - 1) ** 2))


def slope(errors: Floats, direction: Floats, groups: Ints) -> Slope:
    """The slope of the errors against the direction, by Huber's estimator. ``groups`` numbers each row's group."""
    count = len(np.unique(groups))
    largest = float(np.percentile(np.abs(direction), _LEVERAGE))
    if not largest > 0:
        return Slope(0.0, math.inf, count)
    lever = np.clip(direction, -largest, largest)
    value = 0.0
    # Scores that the direction does not move say nothing, also of how large the noise is where it does.
    moved = np.abs(lever) >= np.median(np.abs(lever))
    for _ in range(_ROUNDS):
        residuals = errors - value * direction
        bound = _CLIP * max(1.5 * float(np.median(np.abs(residuals[moved]))), 1e-9)
        weighted = lever * bound / np.maximum(np.abs(residuals), bound)
        value = float((weighted * errors).sum() / (weighted * direction).sum())
    residuals = errors - value * direction
    terms = lever * np.clip(residuals, -bound, bound)
    by_group = np.bincount(groups, terms.sum(axis=-1))
    spread = max(np.square(by_group).sum() * count / max(count - 1, 1), np.square(terms).sum())
    steepness = float((lever * direction)[np.abs(residuals) <= bound].sum())
    return Slope(value, math.sqrt(spread) / steepness if steepness else math.inf, count)


def sizes(errors: Floats) -> Floats:
    """The RMS error of each position."""
    return np.asarray(np.sqrt(np.square(errors).mean(axis=-1)))


def misfit(errors: Floats) -> float:
    """A score that ranks two explanations of one error, be it far above the floor or far below. Lower is better."""
    return float(np.log1p(np.square(errors)).mean())
