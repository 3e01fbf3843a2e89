"""Whether an error leans in one direction by more than is harmless."""

from __future__ import annotations

import math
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


def of_setting(table: Table, name: str) -> Bias:
    harmless = calibration.HARMLESS_CHANGE_OF_FEW if table.is_of_few else calibration.HARMLESS_CHANGE
    return along(table, direction(table, name), harmless)


def offset(table: Table) -> Bias:
    """A shift of all log-probabilities alike, in multiples of the floor."""
    return along(table, np.ones_like(table.left({})), calibration.HARMLESS_OFFSET * (1 + 3 * table.is_of_few))
