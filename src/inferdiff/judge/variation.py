"""Without a reference: judge a difference between two readings of the same scores by how much one side varies."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from inferdiff.core.compared import MIN_POSITIONS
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


def least_floor(precision: Precision) -> float:
    """The least variation between two paths of one server. It is lower if the server is known to be precise."""
    return min(calibration.LEAST_VARIATION, calibration.ASSUMED_LOGIT * coarsest(precision))


def own_measures(pairs: Sequence[tuple[Scores, Scores]], floor: float, what: str) -> list[Measure]:
    """How far two paths of one server differ, as multiples of its own variation. ``what`` starts each sentence.

    The median is that of the worst run of positions, so that it also shows a fault which sets in late.
    """
    if not pairs:
        return []
    errors = gaps(pairs)
    measures = []
    if len(errors) >= MIN_POSITIONS:
        runs = np.lib.stride_tricks.sliding_window_view(errors, MIN_POSITIONS)
        median = float(np.median(runs, axis=1).max())
        sentence = f"{what} by a median of {median:.2g} over {MIN_POSITIONS} positions."
        measures.append(Measure("own/median", median / floor, calibration.LIMITS["own/median"][1], floor, sentence))
    fall = max(map(_fall_of_the_likeliest, pairs)) if np.isfinite(errors).all() else math.inf
    single = floor + calibration.TIED_EXPERTS
    limit = calibration.LIMITS["own/worst"][1]
    sentence = f"{what} by at least {fall:.2g}, for a token that one side finds likeliest."
    return [*measures, Measure("own/worst", fall / single, limit, single, sentence, unseen=limit * single)]


def _fall_of_the_likeliest(pair: tuple[Scores, Scores]) -> float:
    """The most by which one side scores the other's likeliest token lower. It may be more, if it does not list it."""
    falls = []
    for one, other in (pair, pair[::-1]):
        likeliest = max(one, key=one.__getitem__)
        falls.append(one[likeliest] - other.get(likeliest, min(other.values())))
    return max(falls)


def is_within(errors: Floats, variation: Floats) -> bool:
    """Whether the variation that was measured covers the errors, with nothing assumed."""
    if not len(variation):
        return not errors.any()
    typical, rare = calibration.VARIATIONS
    return bool(errors.mean() <= typical * variation.mean() and errors.max() <= rare * variation.max())
