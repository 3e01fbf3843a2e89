"""Without a reference: judge a difference between two readings of the same scores by how much one side varies."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import numpy as np

from inferdiff.core.measure import Measure
from inferdiff.core.trace import Floats, Precision
from inferdiff.judge import calibration
from inferdiff.judge.floor import coarsest

Scores = Mapping[int, float]


def gaps(pairs: Iterable[tuple[Scores, Scores]]) -> Floats:
    """The RMS difference of the listed log-probabilities at each position."""
    return np.asarray(np.nan_to_num([_gap(*pair) for pair in pairs], nan=np.inf, posinf=np.inf))


def _gap(one: Scores, other: Scores) -> float:
    differences = [one[token] - other[token] for token in one.keys() & other.keys()]
    for listing, lacking in ((one, other), (other, one)):
        for token in listing.keys() - lacking:
            at_least = listing[token] - min(lacking.values())  # a token that is not listed scores below all that are
            if at_least > 0:
                differences.append(at_least)
    squares = sum(difference * difference for difference in differences)
    return math.sqrt(squares / max(len(differences), 1))


def measure(errors: Floats, variation: Floats, precision: Precision, what: str) -> Measure:
    """The median error, as a multiple of a server's own variation.

    Only the median is judged: without the model, nothing bounds what a tie between experts does to one position.
    A server may repeat its own rounding exactly, so the floor is at least what its formats give most models.
    """
    assumed = calibration.ASSUMED_LOGIT * coarsest(precision)
    floor = max(assumed, float(np.median(variation)) if len(variation) else 0.0)
    median = float(np.median(errors)) if np.isfinite(errors).all() else math.inf
    sentence = f"Over {len(errors):,} positions, {what} by a median of {median:.2g}."
    return Measure("variation/median", median / floor, calibration.LIMITS["variation/median"][1], floor, sentence)


def is_within(errors: Floats, variation: Floats) -> bool:
    """Whether the variation that was measured covers the errors, with nothing assumed."""
    if not len(variation):
        return not errors.any()
    typical, rare = calibration.VARIATIONS
    return bool(errors.mean() <= typical * variation.mean() and errors.max() <= rare * variation.max())
