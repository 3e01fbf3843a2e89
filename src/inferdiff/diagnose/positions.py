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
_LEAST_STORED = 48
"""How many tokens of an output are stored with their likeliest alternatives."""
_STORED_AFTER_THE_FAULT = 8

Top = list[tuple[int, float]]
"""The likeliest token ids at one position with their log-probabilities, the best first."""


def by_position(origin: Origin, trace: Trace, rescored: Rescored, floor: Floor) -> dict[str, Any]:
    """The error at each position, its limit, and the first wrong position. ``trace`` is the rescored part."""
    measure = origin.measure
    diagnosis: dict[str, Any] = {"limit": floor.limit("logits/worst")}
    position = None
    truth = log_softmax(rescored.truth)
    errors = errors_by_token(trace, rescored, truth, floor)
    if errors and measure and measure.kind.startswith("token/"):  # the other scores of the trace may be right
        errors = "token", errors_of_the_chosen(trace, rescored, truth), floor.logprob
    if errors:
        evidence, sizes, floors = errors
        multiples = sizes / floors
        by_median = measure is not None and measure.kind.endswith("/median")
        limit = floor.limit(f"{evidence}/{'median' if by_median else 'worst'}")
        diagnosis = {"limit": limit, "by_position": [short(multiple) for multiple in multiples]}
        position = next((index for index, multiple in enumerate(multiples) if not multiple <= limit), None)
    if position is None and measure:
        position = measure.position
    if position is None and origin.expected is not None:
        position = first_difference(trace.tokens, origin.expected)
    return diagnosis if position is None else diagnosis | {"position": position}


def engine_tops(trace: Trace) -> list[Top]:
    if trace.logits is not None:
        return _tops(trace.logits)
    if trace.top is not None:
        rows = (zip(ids.tolist(), scores.tolist(), strict=True) for ids, scores in zip(*trace.top, strict=True))
        return [sorted(dict(row).items(), key=lambda pair: -pair[1])[:_TOP] for row in rows]
    return [[] for _ in trace.tokens] if trace.logprobs is None else _only_the_chosen(trace.tokens, trace.logprobs)


def reference_tops(tokens: Sequence[int], rescored: Rescored) -> list[Top]:
    return _tops(rescored.truth) if rescored.chosen is None else _only_the_chosen(tokens, rescored.chosen)


def spelled(text: Text, tokens: Sequence[int], tops: Sequence[Top], position: int) -> list[dict[str, Any]]:
    """The tokens and their alternatives as text, up to a little past the wrong ``position``."""

    def piece(token: int) -> str:
        """A token's text as it reads after another token. Many tokenizers drop the space before the first."""
        alone = text.decode([token])
        twice = text.decode([token, token])
        return twice.removeprefix(alone) if twice.startswith(alone) else alone

    return [
        {"text": piece(token), "top": [[piece(other), round(score, 4)] for other, score in top if np.isfinite(score)]}
        for token, top in zip(tokens[: max(_LEAST_STORED, position + _STORED_AFTER_THE_FAULT)], tops, strict=False)
    ]


def _tops(logits: Floats) -> list[Top]:
    scores = log_softmax(logits)
    count = min(_TOP, logits.shape[-1])
    best = np.argpartition(scores, -count, axis=-1)[:, -count:]
    return [
        sorted(((int(token), float(row[token])) for token in ids), key=lambda pair: -pair[1])
        for row, ids in zip(scores, best, strict=True)
    ]


def _only_the_chosen(tokens: Sequence[int], logprobs: Floats) -> list[Top]:
    return [[(token, float(score))] for token, score in zip(tokens, logprobs, strict=True)]
