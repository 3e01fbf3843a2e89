"""Is a trace equal to the truth up to rounding?"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from inferdiff.judge import calibration
from inferdiff.judge.floor import EPSILON, Floor, distance, log_softmax
from inferdiff.trace import Floats, Greedy, Rescored, Trace


@dataclass(frozen=True)
class Measure:
    """One error, as a multiple of its floor."""

    kind: str
    multiple: float
    limit: float
    floor: float
    what: str
    """A sentence on the two sides, to which the multiple can be added."""
    position: int | None = None

    @property
    def exceeded(self) -> bool:
        return not self.multiple <= self.limit  # NaN exceeds every limit

    def __str__(self) -> str:
        if not np.isfinite(self.multiple):
            return f"{self.what} The engine's scores are not finite."
        shown = f"{float(f'{self.multiple:.2g}'):,.{0 if self.multiple >= 10 else 1}f}"
        return f"{self.what} That is {shown} times the noise floor; rounding explains up to {self.limit:g}."


def measures(trace: Trace, rescored: Rescored, floor: Floor) -> Iterator[Measure]:
    """Everything that the trace's evidence allows, the most telling first."""
    truth = log_softmax(rescored.truth)
    chosen = truth[np.arange(len(truth)), trace.tokens]
    if trace.score is not None:
        yield _beam_score(trace.score, trace.divisor, chosen, floor)
    if trace.logits is not None:
        yield from by_position("logits", distance(trace.logits, rescored.truth), floor.logits)
    elif trace.top is not None:
        yield from by_position(
            "top-k", top_errors(trace.top[1], np.take_along_axis(truth, trace.top[0], -1)), floor.logprob
        )
    elif trace.logprobs is not None:
        yield from by_position("token", np.abs(trace.logprobs - chosen), floor.logprob)
    if isinstance(trace.settings, Greedy):
        yield _choice(trace, truth, chosen, floor)
    if trace.routes is not None and rescored.routers:
        yield _routing(rescored)


def top_errors(logprobs: Floats, truth: Floats) -> Floats:
    errors: Floats = np.sqrt(np.mean(np.square(logprobs - truth), axis=-1))
    return errors


def by_position(evidence: str, errors: Floats, floor: Floats) -> Iterator[Measure]:
    limits = calibration.LIMITS[evidence]
    noun = "logits" if evidence == "logits" else "log-probabilities"
    multiples = np.nan_to_num(errors / floor, nan=np.inf, posinf=np.inf)
    worst = int(multiples.argmax())
    beyond = np.flatnonzero(multiples > limits.worst)
    first = int(beyond[0]) if beyond.size else worst
    since = f" They first leave the floor at token {first + 1}." if first != worst else ""
    what = f"At token {worst + 1} of {len(errors)}, the {noun} are off by {errors[worst]:.2g}.{since}"
    yield Measure(f"{evidence}/worst", float(multiples[worst]), limits.worst, float(floor[worst]), what, first)
    if len(errors) >= calibration.MIN_POSITIONS:
        what = f"Over {len(errors)} tokens, the {noun} are off by a median of {np.median(errors):.2g}."
        yield Measure(f"{evidence}/median", float(np.median(multiples)), limits.median, float(np.median(floor)), what)


def _beam_score(score: float, divisor: float, chosen: Floats, floor: Floor) -> Measure:
    reported, total = score * divisor, float(chosen.sum())
    noise = floor.of_sum(total)
    error = abs(reported - total)
    digits = int(np.clip(1 - np.log10(error), 2, 8)) if 0 < error < np.inf else 2
    what = f"The beam reports a log-probability of {reported:.{digits}f}; its tokens score {total:.{digits}f}."
    return Measure("beam-score", error / noise, calibration.BEAM_SCORE, noise, what)


def _choice(trace: Trace, truth: Floats, chosen: Floats, floor: Floor) -> Measure:
    gaps = truth.max(axis=-1) - chosen
    multiples = gaps / floor.token
    beyond = np.flatnonzero(multiples > calibration.TIE)
    at = int(beyond[0]) if beyond.size else int(multiples.argmax())
    what = (
        f"At token {at + 1}, greedy decoding chose id {trace.tokens[at]}; the reference prefers "
        f"id {int(truth[at].argmax())} by {gaps[at]:.2g} in log-probability."
    )
    return Measure("choice", float(multiples[at]), calibration.TIE, float(floor.token[at]), what, at)


def _routing(rescored: Rescored) -> Measure:
    found = []
    for index, router in enumerate(rescored.routers):
        finite = np.isfinite(router.truth) & np.isfinite(router.plain)
        truth, plain = np.where(finite, router.truth, 0), np.where(finite, router.plain, 0)
        noise = max(np.abs(plain - truth).max(), EPSILON[rescored.precision.weights] * np.abs(truth).max() / 2)
        last_best = np.sort(router.truth, axis=-1)[:, -router.chosen.shape[-1]]
        shortfall = np.nan_to_num(last_best - np.take_along_axis(router.truth, router.chosen, -1).min(axis=-1))
        at = int(shortfall.argmax())
        what = f"Router {index + 1} sent input token {at + 1} to an expert that scores {shortfall[at]:.2g} too low."
        found.append(Measure("routing", float(shortfall[at] / noise), calibration.ROUTER_TIE, float(noise), what))
    return max(found, key=lambda measure: measure.multiple)
