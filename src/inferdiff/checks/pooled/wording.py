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


def sentence(who: str, found: Explanation, settings: Mapping[str, float]) -> str:
    name, own = found.name, settings.get(found.name, 1.0)
    if said := _BY_SIGN.get((name, int(found.factor))):
        return f"{who} {said}."
    if not found.factor:
        return f"{who} behaves as if it had no {name}; the model's is {_number(own)}."
    digits = 6
    if found.interval:
        low, high = found.interval
        digits = int(np.clip(1 - math.floor(math.log10(max((high - low) / found.factor, 1e-4))), 2, 5))
    value = _number(own * found.factor, digits)
    value += f" ({' to '.join(_number(own * each, digits) for each in found.interval)})" if found.interval else ""
    if name != suspects.TEMPERATURE:
        return f"{who} behaves as if its {name} were {value}; the model's is {_number(own)}."
    steps = [f"{each}={setting:g}" for each, setting in found.changes.items() if each != name]
    is_neutral = steps and found.interval and abs(found.factor - 1) < 0.02
    steps = steps if is_neutral else [f"a temperature of {value}", *steps]
    expected = "the model's own" if own == 1 else f"those after a temperature of {own:g}"
    return f"{who} gives the scores after {' and '.join(steps)}, and not {expected}."


def stored(table: Table, found: Explanation, settings: Mapping[str, float]) -> dict[str, Any]:
    """``points`` has, for groups of scores, how far the explanation would move them and how far they are off."""
    own = settings.get(found.name, 1.0)
    errors = table.left({})[ENGINE]
    left = table.left(found.changes)[ENGINE] if found.left is None else found.left
    expected, seen = ((each * table.noise).ravel() for each in (errors - left, errors))
    bins = np.array_split(np.argsort(expected), min(_BINS, len(expected)))
    return {
        "name": found.name,
        "model": own,
        "estimate": own * found.factor,
        "interval": found.interval and [own * each for each in found.interval],
        "beside": {name: value for name, value in found.changes.items() if name != found.name},
        "points": [[short(float(np.median(side[each]))) for side in (expected, seen)] for each in bins],
    }


def _number(value: float, digits: int = 6) -> str:
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,.0f}" if rounded >= 1000 else f"{rounded:g}"
