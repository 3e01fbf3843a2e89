"""What another choice among tied experts can explain, where an engine does not show its routing."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from inferdiff.core.trace import Ints, Rescored
from inferdiff.judge import calibration
from inferdiff.judge.floor import Floor, distance, log_softmax
from inferdiff.judge.regression import sizes
from inferdiff.judge.rounding import router_noise


def flipped(rescored: Rescored, floor: Floor) -> tuple[Ints, ...]:
    """The routing in which every tie goes the other way, and so does each token's closest call."""
    swapped, gaps = [], []
    for router in rescored.routers:
        scores, count = np.nan_to_num(router.truth, nan=-np.inf), router.chosen.shape[-1]
        order = np.argsort(-scores, axis=-1)[:, : count + 1]
        ranked = np.take_along_axis(scores, order, -1)
        swapped.append(np.delete(order, count - 1, axis=-1) if order.shape[-1] > count else router.chosen)
        with np.errstate(invalid="ignore", divide="ignore"):
            gap = (ranked[:, count - 1] - ranked[:, -1]) / router_noise(router, rescored)
        gaps.append(np.nan_to_num(gap, nan=np.inf) if order.shape[-1] > count else np.full(len(gap), np.inf))
    routes = []
    for router, other, gap in zip(rescored.routers, swapped, gaps, strict=True):
        closest = np.min([each for each in gaps if len(each) == len(gap)], axis=0)
        routes.append(np.where((gap <= np.maximum(floor.limit("routing"), closest))[:, None], other, router.chosen))
    return tuple(routes)


def with_flips(floor: Floor, rescored: Rescored, other: Rescored) -> Floor:
    """``other`` followed the flipped routing. Any position may be the one that a flip moves most."""
    truth, moved = log_softmax(rescored.truth), log_softmax(other.truth)
    likely = np.argsort(truth, axis=-1)[:, -calibration.LIKELY_TOKENS :]
    of_tokens = sizes(np.take_along_axis(moved - truth, likely, -1))
    whole = float(distance(other.truth, rescored.truth).max())
    share = calibration.FLIPPED_SHARE
    return replace(floor, logits=floor.logits + share * whole, token=floor.token + share * max(whole, of_tokens.max()))
