"""An explanation as a sentence, and as the data that a result keeps."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from inferdiff.checks.pooled.naming import Explanation
from inferdiff.checks.pooled.samples import ENGINE, Table
from inferdiff.core import suspects
from inferdiff.core.recorder import short

_BINS = 12
_BY_SIGN = {
    (suspects.BOS, -1): "behaves as if the prompt lacked its BOS token",
    (suspects.BOS, 1): "behaves as if it put one more BOS token before the prompt",
    (suspects.SHIFT, 1): "has its scores shifted: each is that of the token before",
    (suspects.SHIFT, -1): "has its scores shifted: each is that of the next token",
}


def sentence(who: str, explanation: Explanation, settings: Mapping[str, float]) -> str:
    """``who`` names the engine, and ``settings`` are the model's own."""
    name = explanation.name
    own = settings.get(name, 1.0)
    if behaviour := _BY_SIGN.get((name, int(explanation.factor))):
        return f"{who} {behaviour}."
    if not explanation.factor:
        return f"{who} behaves as if it had no {name}; the model's is {_number(own)}."
    estimate = _estimate(explanation, own)
    if name != suspects.TEMPERATURE:
        return f"{who} behaves as if its {name} were {estimate}; the model's is {_number(own)}."
    steps = [f"{other}={value:g}" for other, value in explanation.beside.items()]
    is_only_a_filter = steps and explanation.interval and abs(explanation.factor - 1) < 0.02
    if not is_only_a_filter:
        steps.insert(0, f"a temperature of {estimate}")
    expected = "the model's own" if own == 1 else f"those after a temperature of {own:g}"
    return f"{who} gives the scores after {' and '.join(steps)}, and not {expected}."


def stored(table: Table, explanation: Explanation, settings: Mapping[str, float]) -> dict[str, Any]:
    """The explanation as a result keeps it.

    ``points`` has, for groups of scores, how far the explanation would move them and how far they are off.
    """
    own = settings.get(explanation.name, 1.0)
    errors = table.left({})[ENGINE]
    left = table.left(explanation.changes)[ENGINE] if explanation.left is None else explanation.left
    predicted = ((errors - left) * table.noise).ravel()
    seen = (errors * table.noise).ravel()
    groups = np.array_split(np.argsort(predicted), min(_BINS, len(predicted)))
    return {
        "name": explanation.name,
        "model": own,
        "estimate": own * explanation.factor,
        "interval": explanation.interval and [own * factor for factor in explanation.interval],
        "beside": explanation.beside,
        "points": [[short(float(np.median(side[group]))) for side in (predicted, seen)] for group in groups],
    }


def _estimate(explanation: Explanation, own: float) -> str:
    """The setting's estimated value and its interval, with as many digits as that interval justifies."""
    if not explanation.interval:
        return _number(own * explanation.factor)
    low, high = explanation.interval
    relative_width = max((high - low) / explanation.factor, 1e-4)
    digits = int(np.clip(1 - math.floor(math.log10(relative_width)), 2, 5))
    interval = f"{_number(own * low, digits)} to {_number(own * high, digits)}"
    return f"{_number(own * explanation.factor, digits)} ({interval})"


def _number(value: float, digits: int = 6) -> str:
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,.0f}" if rounded >= 1000 else f"{rounded:g}"
