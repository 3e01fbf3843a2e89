"""Confidence intervals for figures that are measured on tokens, by resampling whole documents.

Both models are measured on the same tokens, so a difference is paired. Tokens of one document are far from independent,
and an interval that treated them so would be much too narrow.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from inferdiff.core.trace import Floats, Ints

MIN_DOCUMENTS = 8
_RESAMPLES = 1000
_Z = 1.96


@dataclass(frozen=True)
class Estimate:
    """A measured value with its confidence interval."""

    value: float
    low: float | None
    high: float | None
    """The ends of the 95% interval. There is none below ``MIN_DOCUMENTS``."""
    documents: int

    def mapped(self, rising: Callable[[float], float]) -> Estimate:
        """The estimate of ``rising(value)``, for a function that only rises."""
        low, high = (None if end is None else rising(end) for end in (self.low, self.high))
        return Estimate(rising(self.value), low, high, self.documents)

    def exceeds(self, bound: float) -> bool | None:
        """Whether the value is above the bound. ``None`` if the interval does not decide it."""
        if self.low is None or self.high is None:
            return None
        if self.low > bound:
            return True
        if self.high <= bound:
            return False
        return None

    def documents_needed(self, bound: float) -> int | None:
        """About how many documents would decide ``exceeds``, if the value held. ``None`` if it equals the bound."""
        if self.low is None or self.high is None:
            return MIN_DOCUMENTS
        reach = self.value - self.low if self.value > bound else self.high - self.value
        gap = abs(self.value - bound)
        if not gap:
            return None
        return max(self.documents + 1, math.ceil(self.documents * (reach / gap) ** 2))


def mean_of(documents: Sequence[Floats]) -> Estimate:
    """The mean over all values of all documents."""
    sums = np.array([document.sum(dtype=np.float64) for document in documents], dtype=np.float64)
    sizes = np.array([len(document) for document in documents], dtype=np.float64)
    return _resampled(lambda counts: float(counts @ sums / (counts @ sizes)), len(documents))


def share_of(documents: Sequence[Floats]) -> Estimate:
    """The mean of counts. Where none was seen, resampling sees none either, so the rule of three gives the interval."""
    estimate = mean_of(documents)
    if estimate.low is None or any(document.any() for document in documents):
        return estimate
    return Estimate(0.0, 0.0, min(1.0, 3 / sum(map(len, documents))), estimate.documents)


def quantile_of(documents: Sequence[Floats], share: float) -> Estimate:
    values = np.concatenate(documents)
    order = np.argsort(values)
    owners = np.repeat(np.arange(len(documents)), [len(document) for document in documents])[order]

    def quantile(counts: Ints) -> float:
        below = np.cumsum(counts[owners])
        return float(values[order[np.searchsorted(below, share * below[-1])]])

    return _resampled(quantile, len(documents))


def _resampled(statistic: Callable[[Ints], float], count: int) -> Estimate:
    """A statistic with its bootstrap interval. It takes how often each of the ``count`` documents is drawn."""
    value = statistic(np.ones(count, dtype=np.int64))
    if count < MIN_DOCUMENTS:
        return Estimate(value, None, None, count)
    random = np.random.RandomState(0)
    drawn = [statistic(np.bincount(random.randint(count, size=count), minlength=count)) for _ in range(_RESAMPLES)]
    low, high = np.percentile(drawn, [2.5, 97.5])
    # Percentiles are too narrow on few documents, by the ratio of Student's t to the normal, and by Bessel's factor.
    widening = (1 + (_Z**2 + 1) / (4 * (count - 1)) + 1.44 / (count - 1) ** 2) * math.sqrt(count / (count - 1))
    return Estimate(value, float(value - widening * (value - low)), float(value + widening * (high - value)), count)
