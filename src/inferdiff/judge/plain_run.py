"""Judge a server's scores against those of its plain run, by how far a harmless change moves that run's own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from inferdiff.core.compared import MIN_POSITIONS
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.measure import Measure
from inferdiff.core.trace import Floats, Precision
from inferdiff.judge import calibration
from inferdiff.judge.floor import EPSILON, coarsest
from inferdiff.judge.intervals import Estimate, mean_of
from inferdiff.judge.variation import Scores

TYPICAL = "plain-run/typical"
SEVERAL = "plain-run/several"
SINGLE = "plain-run/single"

_BLOCK = 4
"""Neighbouring positions err alike, so an interval resamples blocks of so many."""
_NEGLIGIBLE = 1 / 8
"""An error below this share of the floor counts as that share. An error of zero has no logarithm."""


@dataclass(frozen=True)
class Noise:
    """What rounding alone does to the plain run's scores."""

    floor: float
    """The error of a typical position."""
    is_measured: bool
    """If not, the floor is what the server's number formats give most models."""
    outlier_share: float = 0.0
    """The share of positions that are outliers. Tied experts make such ones."""
    worst: float = 0.0
    is_dense: bool = False
    """Whether the model is known to have no experts. Rounding then never moves one position far more than others."""

    @property
    def limit(self) -> float:
        return calibration.PLAIN_RUN_LIMIT if self.is_measured else calibration.PLAIN_RUN_LIMIT_IF_ASSUMED

    @property
    def outlier(self) -> float:
        """The error from which a position is an outlier."""
        least = 0.0 if self.is_dense else calibration.TIED_EXPERTS_AT_SEVERAL
        return max(calibration.PLAIN_RUN_OUTLIER * self.floor, least)

    @property
    def gross(self) -> float:
        """The error from which a single position is wrong."""
        times_floor, times_worst = calibration.PLAIN_RUN_SINGLE
        least = 0.0 if self.is_dense else calibration.TIED_EXPERTS_AT_ONE
        return max(times_floor * self.floor, times_worst * self.worst, least)

    def widened(self, factor: float) -> Noise:
        return replace(self, floor=factor * self.floor, worst=factor * self.worst)


def noise_of(on_short_prompts: Floats, on_this_path: Floats, precision: Precision, *, is_dense: bool) -> Noise:
    """The noise, from the errors of the reordered run. A run that changed no bit has measured nothing.

    The reordered run may have a fault of its own on some path, so no path's floor is far above that of short prompts.
    """
    if not len(on_short_prompts) or not np.median(on_short_prompts):
        return Noise(calibration.ASSUMED_LOGIT * max(coarsest(precision), EPSILON["float16"]), is_measured=False)
    least = calibration.PLAIN_RUN_LEAST_ULPS * max(EPSILON[precision.cache], EPSILON["float16"])
    floor = max(least, _geometric_mean(on_short_prompts, least))
    if len(on_this_path):
        floor = float(np.clip(_geometric_mean(on_this_path, least), floor, calibration.PLAIN_RUN_GROWTH * floor))
    noise = Noise(floor, is_measured=True, worst=float(on_short_prompts.max()), is_dense=is_dense)
    return replace(noise, outlier_share=float(np.mean(on_short_prompts > noise.outlier)))


def _geometric_mean(errors: Floats, floor: float) -> float:
    return math.exp(np.log(np.maximum(errors, _NEGLIGIBLE * floor)).mean())


def blocks_of(sequences: Sequence[Floats]) -> list[Floats]:
    """The values of each sequence in short runs, which an interval takes to be independent."""
    return [values[start : start + _BLOCK] for values in sequences for start in range(0, len(values), _BLOCK)]


def typical_error(sequences: Sequence[Floats], noise: Noise) -> Estimate:
    """The geometric mean of the errors, with its interval. A few large errors hardly move it."""
    logarithms = [np.log(np.maximum(errors, _NEGLIGIBLE * noise.floor)) for errors in sequences]
    return mean_of(blocks_of(logarithms)).mapped(math.exp)


def measures(sequences: Sequence[Floats], noise: Noise, what: str, sought: Measure | None = None) -> list[Measure]:
    """How far the errors are beyond the noise: at most positions, at several, and at a single one.

    ``sought`` is the measure of a fault that is being looked for again. A fault close to its limit must not slip under
    it by chance, so the limits are then closer to the noise.
    """
    errors = np.sort(np.concatenate(sequences))[::-1]
    where = f"{what}, the log-probabilities"
    if not np.isfinite(errors).all():
        return [Measure(SINGLE, math.inf, noise.limit, noise.floor, f"{where} cannot be compared.")]

    typical = typical_error(sequences, noise)
    interval = "" if typical.low is None else f" ({typical.low:.2g} to {typical.high:.2g})"
    sentence = f"{where} are off by {typical.value:.2g}{interval} at a typical one of {len(errors):,} positions."
    if sought:
        limit = min(noise.limit, max(sought.multiple / 2, calibration.PLAIN_RUN_AGAIN * noise.limit))
        at_most = Measure(TYPICAL, typical.value / noise.floor, limit, noise.floor, sentence)
    else:
        at_most = Measure(TYPICAL, (typical.low or typical.value) / noise.floor, noise.limit, noise.floor, sentence)

    fewest, times_expected = calibration.PLAIN_RUN_OUTLIERS
    count = fewest + math.ceil(times_expected * noise.outlier_share * len(errors))
    if sought and sought.kind == SEVERAL:
        count = math.ceil(count / 2)
    error = float(errors[count - 1]) if count <= len(errors) else 0.0
    sentence = f"{where} are off by {error:.2g} or more at {count} of {len(errors):,} positions."
    several = Measure(SEVERAL, error / noise.floor, _two_digits(noise.outlier / noise.floor), noise.floor, sentence)

    gross = noise.gross
    if sought and sought.kind == SINGLE:
        gross *= calibration.PLAIN_RUN_AGAIN
    sentence = f"{where} are off by {errors[0]:.2g} at one of {len(errors):,} positions."
    single = Measure(SINGLE, errors[0] / noise.floor, _two_digits(gross / noise.floor), noise.floor, sentence)
    return [at_most, several, single]


def first_exceeded(measures: Sequence[Measure], positions: int) -> Measure | None:
    """The measure of a fault, if there is one. A few positions can show a fault, but not that there is none."""
    wrong = next((measure for measure in measures if measure.exceeded), None)
    if not wrong and positions < MIN_POSITIONS:
        raise NotRun(f"only {positions} positions could be compared")
    return wrong


def require_a_like_perplexity(lost_logprobs: Sequence[Floats], *, is_sought: bool) -> None:
    """For a cache of 8 bits. The KL alone would not do: it stays small in a model that is unsure of its tokens.

    ``is_sought`` is for a ruin that is being looked for again, which must not slip under the limit by chance.
    """
    ratio = mean_of(lost_logprobs).mapped(math.exp)
    at_least = ratio.value if is_sought else ratio.low
    limit = calibration.RUINOUS_PERPLEXITY_OF_8_BITS
    if at_least is not None and at_least > limit:
        size = f"Natural text has {ratio.value:.3g} times the perplexity that it has without them"
        raise Finding("ruin", f"The lossy flags ruin the model. {size}. For these flags, ruin starts at {limit:g}.")


def _two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def regret(expected: Scores, chosen: int) -> float:
    """How far the reference puts a greedy token below its own best. A token that it does not list is further below."""
    return max(expected.values()) - expected.get(chosen, min(expected.values()))


def listed_kl(expected: Scores, actual: Scores) -> float:
    """The KL divergence, as far as the likeliest tokens show it. The true one is no smaller.

    The tokens that the reference does not list count as one. One that only the reference lists has at most the
    candidate's lowest score.
    """
    lowest = min(actual.values())
    p = np.exp(list(expected.values()))
    q = np.exp([actual.get(token, min(lowest, score)) for token, score in expected.items()])
    p, q = (np.maximum(np.append(listed, 1 - listed.sum()), 1e-6) for listed in (p, q))
    return max(0.0, float(p @ np.log(p / q)))
