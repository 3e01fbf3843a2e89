"""What another choice among tied experts can explain, where an engine does not show its routing."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from inferdiff.core.trace import Floats, Ints, Rescored, Router
from inferdiff.judge import calibration
from inferdiff.judge.floor import Floor, distance, log_softmax
from inferdiff.judge.regression import sizes
from inferdiff.judge.rounding import router_noise


def flipped(rescored: Rescored, floor: Floor) -> tuple[Ints, ...]:
    """The routing in which every tie goes the other way, and so does each token's closest call."""
    swaps = [_swap_last_expert(router, rescored) for router in rescored.routers]
    routes = []
    for router, (swapped, gaps) in zip(rescored.routers, swaps, strict=True):
        of_same_tokens = [other_gaps for _, other_gaps in swaps if len(other_gaps) == len(gaps)]
        closest = np.min(of_same_tokens, axis=0)
        flips = gaps <= np.maximum(floor.limit("routing"), closest)
        routes.append(np.where(flips[:, None], swapped, router.chosen))
    return tuple(routes)


def _swap_last_expert(router: Router, rescored: Rescored) -> tuple[Ints, Floats]:
    """Each token's experts with the runner-up in place of the last, and the gap between the two in units of noise."""
    scores = np.nan_to_num(router.truth, nan=-np.inf)
    count = router.chosen.shape[-1]
    order = np.argsort(-scores, axis=-1)[:, : count + 1]
    if order.shape[-1] <= count:  # every expert is chosen
        return router.chosen, np.full(len(scores), np.inf)
    ranked = np.take_along_axis(scores, order, -1)
    with np.errstate(invalid="ignore", divide="ignore"):
        gaps = (ranked[:, count - 1] - ranked[:, -1]) / router_noise(router, rescored)
    return np.delete(order, count - 1, axis=-1), np.nan_to_num(gaps, nan=np.inf)


def with_flips(floor: Floor, rescored: Rescored, other: Rescored) -> Floor:
    """The floor, raised by what the flipped routing of ``other`` moves. Any position may be the one moved most."""
    truth = log_softmax(rescored.truth)
    moved = log_softmax(other.truth)
    likely = np.argsort(truth, axis=-1)[:, -calibration.LIKELY_TOKENS :]
    of_tokens = sizes(np.take_along_axis(moved - truth, likely, -1))
    whole = float(distance(other.truth, rescored.truth).max())
    share = calibration.FLIPPED_SHARE
    return replace(floor, logits=floor.logits + share * whole, token=floor.token + share * max(whole, of_tokens.max()))
