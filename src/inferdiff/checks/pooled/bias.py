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

_STEP = 0.02
"""By how much the logarithm of a setting is changed, to find the direction in which that moves the scores.

It is small enough to be linear, and far above the truth's own rounding.
"""
_LARGER_STEPS = {suspects.EPSILON: 1.0}


@dataclass(frozen=True)
class Bias:
    """How the errors slope along one direction. For a setting, the slopes are in the logarithm of its factor."""

    engine: Slope
    floor: Slope
    harmless: float

    @property
    def excess(self) -> float:
        """How far the engine's slope lies beyond all that rounding could give."""
        of_rounding = calibration.FLOOR_BIAS * self.floor.value
        above = self.engine.value - max(of_rounding, 0)
        below = min(of_rounding, 0) - self.engine.value
        return max(above, below) - self.harmless

    def is_beyond(self, z: float) -> bool:
        """Whether the excess is more than ``z`` standard errors."""
        return self.excess > self.engine.reach(z)

    @property
    def visible(self) -> float:
        """The slope that would have been a finding in five runs of six."""
        least = self.harmless + calibration.FLOOR_BIAS * abs(self.floor.value)
        return least + self.engine.reach(calibration.BIAS_Z) + self.engine.error


def direction(table: Table, name: str, factor: float = 1.0, beside: Changes | None = None) -> Floats:
    """How the scores move with the logarithm of a setting's factor, near ``factor``. ``beside`` are other changes."""
    others = dict(beside or {})
    here = others if factor == 1 else {name: factor} | others
    return table.moved(here, {name: a_step_from(name, factor)} | others) / _LARGER_STEPS.get(name, _STEP)


def a_step_from(name: str, factor: float = 1.0) -> float:
    """The factor whose pass tells the ``direction`` of a setting near ``factor``."""
    return factor * math.exp(_LARGER_STEPS.get(name, _STEP))


def along(table: Table, moves: Floats, harmless: float, left: Floats | None = None) -> Bias:
    """The bias in the direction ``moves``. If ``left`` is given, it takes the place of the engine's error."""
    errors = table.left({})
    engine = slope(errors[ENGINE] if left is None else left, moves[ENGINE], table.groups)
    return Bias(engine, slope(errors[FLOOR], moves[FLOOR], table.groups), harmless)


def towards_setting(table: Table, name: str, rounded: Sequence[str], *, truncates: bool) -> Bias:
    """The bias in the direction of a setting.

    Directions overlap, so only that part of this one counts which the ``rounded`` settings do not share.
    """
    if table.is_of_few:
        harmless = calibration.HARMLESS_CHANGE_OF_FEW
    elif truncates:
        harmless = calibration.HARMLESS_TRUNCATION
    else:
        harmless = calibration.HARMLESS_CHANGE
    others = [direction(table, other) for other in rounded]
    moves = apart(direction(table, name), others)
    shares = [abs(slope(other[ENGINE], moves[ENGINE], table.groups).value) for other in others]
    setting = suspects.DECOYS[name][0] if name in suspects.DECOYS else name
    own_multiple = calibration.HARMLESS_MULTIPLES.get(setting, 1.0)
    return along(table, moves, harmless * max([own_multiple, *shares]))


def apart(moves: Floats, others: Sequence[Floats]) -> Floats:
    """The part of a direction that no combination of the other directions gives."""
    if not others:
        return moves
    basis = np.stack(others, axis=-1)
    shares = np.linalg.lstsq(basis[ENGINE].reshape(-1, len(others)), moves[ENGINE].ravel(), rcond=None)[0]
    return np.asarray(moves - basis @ shares)


def offset(table: Table) -> Bias:
    """A shift of all log-probabilities alike, in multiples of the floor."""
    harmless = calibration.HARMLESS_OFFSET * (4 if table.is_of_few else 1)
    return along(table, np.ones_like(table.left({})), harmless)
