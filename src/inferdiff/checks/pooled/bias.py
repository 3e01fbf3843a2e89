"""Whether an error leans in one direction by more than is harmless."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from inferdiff.checks.pooled.samples import ENGINE, FLOOR, Changes, Table
from inferdiff.core import suspects
from inferdiff.core.trace import Floats
from inferdiff.judge import calibration
from inferdiff.judge.regression import Slope, slope

_STEPS = {suspects.EPSILON: 1.0}
_STEP = 0.02
"""In the logarithm of a setting. It is small enough to be linear, and far above the truth's own rounding."""


@dataclass(frozen=True)
class Bias:
    """Slopes along one direction. For a setting, they are in the logarithm of its factor."""

    engine: Slope
    floor: Slope
    harmless: float

    @property
    def excess(self) -> float:
        """How far the engine's lies beyond all that rounding could give."""
        own = calibration.FLOOR_BIAS * self.floor.value
        return max(self.engine.value - max(own, 0), min(own, 0) - self.engine.value) - self.harmless

    def is_beyond(self, z: float) -> bool:
        return self.excess > self.engine.reach(z)

    @property
    def visible(self) -> float:
        """The slope that would have been a finding in five runs of six."""
        least = self.harmless + calibration.FLOOR_BIAS * abs(self.floor.value)
        return least + self.engine.reach(calibration.BIAS_Z) + self.engine.error


def direction(table: Table, name: str, at: float = 1.0, beside: Changes | None = None) -> Floats:
    """In which the scores move with the logarithm of a setting's factor, near the factor ``at``."""
    step, beside = _STEPS.get(name, _STEP), dict(beside or {})
    here = beside if at == 1 else {name: at} | beside
    return table.moved(here, {name: at * math.exp(step)} | beside) / step


def along(table: Table, moves: Floats, harmless: float, left: Floats | None = None) -> Bias:
    """``left`` takes the place of the engine's error."""
    errors = table.left({})
    engine = slope(errors[ENGINE] if left is None else left, moves[ENGINE], table.groups)
    return Bias(engine, slope(errors[FLOOR], moves[FLOOR], table.groups), harmless)


def of_setting(table: Table, name: str, rounded: Sequence[str], *, truncates: bool) -> Bias:
    """Directions overlap, so only that part of this one counts which the ``rounded`` settings do not share."""
    harmless = calibration.HARMLESS_TRUNCATION if truncates else calibration.HARMLESS_CHANGE
    harmless = calibration.HARMLESS_CHANGE_OF_FEW if table.is_of_few else harmless
    others = [direction(table, each) for each in rounded]
    moves = apart(direction(table, name), others)
    shares = [abs(slope(each[ENGINE], moves[ENGINE], table.groups).value) for each in others]
    own = calibration.HARMLESS_MULTIPLES.get(suspects.DECOYS.get(name, (name,))[0], 1.0)
    return along(table, moves, harmless * max([own, *shares]))


def apart(moves: Floats, others: Sequence[Floats]) -> Floats:
    if not others:
        return moves
    basis = np.stack(others, axis=-1)
    shares = np.linalg.lstsq(basis[ENGINE].reshape(-1, len(others)), moves[ENGINE].ravel(), rcond=None)[0]
    return np.asarray(moves - basis @ shares)


def offset(table: Table) -> Bias:
    """A shift of all log-probabilities alike, in multiples of the floor."""
    return along(table, np.ones_like(table.left({})), calibration.HARMLESS_OFFSET * (1 + 3 * table.is_of_few))
