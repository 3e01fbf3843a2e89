"""Is a trace equal to the truth up to rounding?"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from inferdiff.core.compared import MIN_POSITIONS
from inferdiff.core.measure import Measure
from inferdiff.core.trace import Floats, Greedy, Ints, Rescored, Router, Trace
from inferdiff.judge import calibration
from inferdiff.judge.floor import EPSILON, Floor, distance, log_softmax


def measure(kind: str, error: float, noise: float, floor: Floor, what: str, position: int | None = None) -> Measure:
    return Measure(kind, float(error / noise), floor.limit(kind), float(noise), what, position)


def measures(trace: Trace, rescored: Rescored, floor: Floor) -> Iterator[Measure]:
    """Everything that the trace's evidence allows, the most telling first."""
    truth = log_softmax(rescored.truth)
    chosen = truth[np.arange(len(truth)), trace.tokens]
    if trace.score is not None:
        total = (chosen if rescored.chosen is None else rescored.chosen).sum()
        yield _beam_score(trace.score * trace.divisor, float(total), floor)
    if by_token := errors_by_token(trace, rescored, truth, floor):
        evidence, errors, noise = by_token
        yield from _by_position(evidence, errors, noise, floor)
    if by_token and evidence != "token" and trace.logprobs is not None and trace.score is None:
        own_errors = errors_of_the_chosen(trace, rescored, truth)
        yield from _by_position("token", own_errors, floor.logprob, floor, "log-probabilities of the chosen tokens")
    if isinstance(trace.settings, Greedy):
        yield _choice(trace, truth, chosen, floor)
    if trace.score is not None and trace.logprobs is not None:
        yield own_sum(trace.score * trace.divisor, trace.logprobs, floor)
    if trace.routes is not None and rescored.routers:
        yield _routing(rescored, floor)


def errors_by_token(trace: Trace, rescored: Rescored, truth: Floats, floor: Floor) -> tuple[str, Floats, Floats] | None:
    """The trace's best kind of evidence, with its error and floor at each token. ``truth`` is in log-probabilities."""
    if trace.logits is not None and rescored.chosen is None:
        return "logits", distance(trace.logits, rescored.truth), floor.logits
    if trace.logits is None and trace.top is not None:
        return "top-k", _top_errors(*trace.top, truth), floor.logprob
    if trace.logits is None and trace.logprobs is None:
        return None
    return "token", errors_of_the_chosen(trace, rescored, truth), floor.logprob


def errors_of_the_chosen(trace: Trace, rescored: Rescored, truth: Floats) -> Floats:
    """The error in each token's own log-probability: the one that the engine reports, or else that of its logits."""
    chosen = np.arange(len(truth)), trace.tokens
    actual = trace.logprobs
    if actual is None:
        assert trace.logits is not None
        actual = log_softmax(trace.logits)[chosen]
    expected = truth[chosen] if rescored.chosen is None else rescored.chosen
    return np.asarray(np.abs(actual - expected))


def of_top_tokens(ids: Ints, logprobs: Floats, true_logprobs: Floats, floor: Floor) -> Iterator[Measure]:
    """The measures of a list of the likeliest tokens at each position."""
    return _by_position("top-k", _top_errors(ids, logprobs, true_logprobs), floor.logprob, floor)


def _top_errors(ids: Ints, logprobs: Floats, truth: Floats) -> Floats:
    return np.asarray(np.sqrt(np.square(logprobs - np.take_along_axis(truth, ids, -1)).mean(axis=-1)))


def _by_position(evidence: str, errors: Floats, noise: Floats, floor: Floor, noun: str = "") -> Iterator[Measure]:
    """The measure of the worst position, and that of the median one if there are enough positions."""
    noun = noun or ("logits" if evidence == "logits" else "log-probabilities")
    multiples = np.nan_to_num(errors / noise, nan=np.inf, posinf=np.inf)
    worst = int(multiples.argmax())
    limit = limit_of_the_worst(floor.limit(f"{evidence}/worst"), len(errors))
    first = _first_beyond(multiples, limit)
    since = f"go wrong at token {first + 1} and " if first != worst else ""
    what = f"The {noun} {since}are off by {errors[worst]:.2g} at token {worst + 1} of {len(errors)}."
    unseen = float((limit * noise + errors).max())
    yield Measure(f"{evidence}/worst", float(multiples[worst]), limit, float(noise[worst]), what, first, unseen)
    if len(errors) >= MIN_POSITIONS:
        what = f"Over {len(errors)} tokens, the {noun} are off by a median of {np.median(errors):.2g}."
        typical = float(np.median(noise))
        yield measure(f"{evidence}/median", float(np.median(multiples)) * typical, typical, floor, what)


def limit_of_the_worst(limit: float, positions: int) -> float:
    """The limit on the worst of so many positions. The more there are, the further out the worst one lies."""
    return round(limit * (1 + calibration.WORST_GROWTH * float(np.log10(max(1, positions / 100)))), 1)


def _first_beyond(multiples: Floats, limit: float) -> int:
    """The first position past the limit, or else the nearest to it."""
    beyond = np.flatnonzero(multiples > limit)
    return int(beyond[0] if beyond.size else multiples.argmax())


def _beam_score(reported: float, total: float, floor: Floor) -> Measure:
    error = abs(reported - total)
    digits = int(np.clip(2 - np.log10(error), 2, 8)) if 0 < error < np.inf else 2
    what = f"The engine reports a log-probability of {reported:.{digits}f}; the tokens score {total:.{digits}f}."
    return measure("beam-score", error, floor.of_sum(total), floor, what)


def own_sum(reported: float, logprobs: Floats, floor: Floor) -> Measure:
    """A beam's score against the engine's own terms. It is a sum in float32 whatever the dtype, so it must be close."""
    total = float(logprobs.sum(dtype=np.float64))
    noise = len(logprobs) * EPSILON["float32"] * max(abs(total), calibration.ASSUMED_LOGIT) + float(floor.softmax.sum())
    what = f"The engine reports a log-probability of {reported:.5f}; its own for the tokens add up to {total:.5f}."
    return measure("beam-score", abs(reported - total), noise, floor, what)


def _choice(trace: Trace, truth: Floats, chosen: Floats, floor: Floor) -> Measure:
    """How far below the reference's best token a greedy choice lies."""
    gaps = truth.max(axis=-1) - chosen
    limit = floor.limit("choice")
    step = _first_beyond(gaps / floor.token, limit)
    what = (
        f"At token {step + 1}, greedy decoding chose id {trace.tokens[step]}; the reference prefers "
        f"id {int(truth[step].argmax())} by {gaps[step]:.2g} in log-probability."
    )
    noise = float(floor.token[step])
    return Measure("choice", float(gaps[step] / noise), limit, noise, what, step, limit * float(floor.token.max()))


def routed_by_a_tie(rescored: Rescored, floor: Floor) -> bool:
    """Whether rounding could have sent any token to another expert. It matters where an engine hides its routing."""
    for router in rescored.routers:
        ranked = np.sort(router.truth, axis=-1)
        count = router.chosen.shape[-1]
        if count < ranked.shape[-1]:
            closest = np.nanmin(ranked[:, -count] - ranked[:, -count - 1])
            if closest <= floor.limit("routing") * router_noise(router, rescored):
                return True
    return False


def router_noise(router: Router, rescored: Rescored) -> float:
    """The most that rounding moves one router's scores."""
    largest = np.abs(router.truth[np.isfinite(router.truth)]).max(initial=0)
    return float(max(router.error, EPSILON[rescored.precision.weights] * largest / 2))


def _routing(rescored: Rescored, floor: Floor) -> Measure:
    """How far below the reference's best experts a chosen one lies, in the router where that is worst."""
    by_router = []
    for index, router in enumerate(rescored.routers):
        noise = router_noise(router, rescored)
        last_best = np.sort(router.truth, axis=-1)[:, -router.chosen.shape[-1]]
        worst_chosen = np.take_along_axis(router.truth, router.chosen, -1).min(axis=-1)
        shortfall = np.nan_to_num(last_best - worst_chosen)
        position = int(shortfall.argmax())
        what = (
            f"Router {index + 1} sent input token {position + 1} to an expert that scores "
            f"{shortfall[position]:.2g} too low."
        )
        by_router.append(measure("routing", shortfall[position], noise or 1.0, floor, what))
    return max(by_router, key=lambda routing: routing.multiple)
