"""The first wrong token of a trace, and what each side thought likely at each token."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from inferdiff.core.recorder import Origin, short
from inferdiff.core.trace import Floats, Rescored, Trace
from inferdiff.judge.exact import first_difference
from inferdiff.judge.floor import Floor, log_softmax
from inferdiff.judge.rounding import errors_by_token, errors_of_the_chosen
from inferdiff.models.text import Text

_TOP = 5
_SHOWN, _AFTER = 48, 8
"""Tokens that are stored with their top five: at least the former, and the latter beyond the first wrong one."""

Top = list[tuple[int, float]]


def by_position(origin: Origin, trace: Trace, rescored: Rescored, floor: Floor) -> dict[str, Any]:
    """``trace`` is the part of the origin's that was rescored."""
    measure = origin.measure
    found: dict[str, Any] = {"limit": floor.limit("logits/worst")}
    position = None
    truth = log_softmax(rescored.truth)
    errors = errors_by_token(trace, rescored, truth, floor)
    if errors and measure and measure.kind.startswith("token/"):  # the other scores of the trace may be right
        errors = "token", errors_of_the_chosen(trace, rescored, truth), floor.logprob
    if errors:
        evidence, multiples = errors[0], errors[1] / errors[2]
        by_median = measure is not None and measure.kind.endswith("/median")
        limit = floor.limit(f"{evidence}/{'median' if by_median else 'worst'}")
        found = {"limit": limit, "by_position": [short(each) for each in multiples]}
        position = next((at for at, each in enumerate(multiples) if not each <= limit), None)
    if position is None and measure:
        position = measure.position
    if position is None and origin.expected is not None:
        position = first_difference(trace.tokens, origin.expected)
    return found if position is None else found | {"position": position}


def engine_tops(trace: Trace) -> list[Top]:
    if trace.logits is not None:
        return _tops(trace.logits)
    if trace.top is not None:
        rows = (zip(ids.tolist(), scores.tolist(), strict=True) for ids, scores in zip(*trace.top, strict=True))
        return [sorted(dict(row).items(), key=lambda pair: -pair[1])[:_TOP] for row in rows]
    return [[] for _ in trace.tokens] if trace.logprobs is None else _own(trace.tokens, trace.logprobs)


def reference_tops(tokens: Sequence[int], rescored: Rescored) -> list[Top]:
    return _tops(rescored.truth) if rescored.chosen is None else _own(tokens, rescored.chosen)


def spelled(text: Text, tokens: Sequence[int], tops: Sequence[Top], position: int) -> list[dict[str, Any]]:
    def piece(token: int) -> str:
        """As it reads after another token: many tokenizers drop the space before the first."""
        alone, twice = text.decode([token]), text.decode([token, token])
        return twice.removeprefix(alone) if twice.startswith(alone) else alone

    return [
        {"text": piece(token), "top": [[piece(each), round(score, 4)] for each, score in top if np.isfinite(score)]}
        for token, top in zip(tokens[: max(_SHOWN, position + _AFTER)], tops, strict=False)
    ]


def _tops(logits: Floats) -> list[Top]:
    scores, count = log_softmax(logits), min(_TOP, logits.shape[-1])
    best = np.argpartition(scores, -count, axis=-1)[:, -count:]
    return [
        sorted(((int(token), float(row[token])) for token in ids), key=lambda pair: -pair[1])
        for row, ids in zip(scores, best, strict=True)
    ]


def _own(tokens: Sequence[int], logprobs: Floats) -> list[Top]:
    return [[(token, float(score))] for token, score in zip(tokens, logprobs, strict=True)]
