"""Find the one setting that explains an error, and its value. One that explains only a part is not named."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from inferdiff.checks.pooled import bias
from inferdiff.checks.pooled.samples import ENGINE, FLOOR, Changes, Table
from inferdiff.core import suspects
from inferdiff.core.deferral import each
from inferdiff.core.errors import NotRun
from inferdiff.core.trace import Floats
from inferdiff.judge import calibration
from inferdiff.judge.regression import misfit, sizes, slope

_CONTINUOUS = {
    suspects.TEMPERATURE: (0.3, 0.6, 0.8, 1.3),
    suspects.ROPE_BASE: (0.01, 0.1, 0.5, 2.0, 10.0, 100.0),
    suspects.ROPE_SCALE: (0.125, 0.25, 0.5, 2.0, 4.0),
    suspects.ATTENTION_SCALE: (0.5, 2.0, 8.0),
    suspects.EPSILON: (0.1, 10.0, 1000.0),
}
"""The settings that can have any value, each with the factors from which the fit of a large error may start."""
_TOP_KS = (5, 10, 20, 40, 50, 64, 100)
_TOP_PS = (0.5, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99)
_FILTERS: list[Changes] = [{suspects.TOP_K: top_k} for top_k in _TOP_KS]
_FILTERS += [{suspects.TOP_P: top_p} for top_p in _TOP_PS]
_SCREENED = 4
"""The sequences on which all suspects of a large error are tried."""
_FINALISTS = 2
"""The suspects that then get a full fit."""
_ROUNDS = 6
"""The most steps of a full fit, after its first."""

# Sizes of an error, in multiples of the floor's own error
_FAINT = 1.15
"""An error whose curvature the noise hides."""
_CLEAR = 1.4
"""An error that is clearly above that of a healthy run."""
_LARGE = 2.0
"""An error that need not be linear in the setting."""
_AT_THE_FLOOR = 2.0
"""An error that a fit may leave, and still explain it."""

_NEARLY_ALL = 0.03
"""Far above the floor, a fit may instead leave this share of the error."""
_LEANS = 3.3
"""The standard errors by which the rest of an error must lean towards another setting, to refute a suspect."""
_ROUGH = 0.005
"""A standard error, in the logarithm of a factor, above which an estimate is rough."""
_LINEAR = 0.08
"""As far as a rough estimate can tell, the scores follow so large a change of that logarithm in a straight line."""


@dataclass(frozen=True)
class Explanation:
    """A suspect: the setting ``name``, with the changes under which the truth comes closest to the engine."""

    name: str
    changes: Changes
    misfit: float
    interval: tuple[float, float] | None = None
    """The factor's interval at 95%, widened by its rounding. A setting that takes only some values has none."""
    left: Floats | None = None
    """The error that a fit leaves."""

    @property
    def factor(self) -> float:
        return self.changes[self.name]

    @property
    def beside(self) -> dict[str, float]:
        """The changes of other settings, such as a top-k beside a temperature."""
        return {name: value for name, value in self.changes.items() if name != self.name}


def explain(table: Table, settings: Mapping[str, float], *, is_in_a_hurry: bool = False) -> Explanation | None:
    """The one setting that explains the table's error, if there is one.

    ``settings`` are the model's own. In a hurry, a short cut is tried before all suspects are.
    """
    errors = table.left({})
    size = _typical_size(errors[ENGINE])
    usual = _typical_size(errors[FLOOR])
    names = [suspects.TEMPERATURE, *(name for name in _CONTINUOUS if name in settings)]
    is_large = size > _LARGE * usual
    screened = table.first(_SCREENED) if is_large else table
    if is_in_a_hurry and size > _CLEAR * usual and (by_short_cut := _by_the_nearest_slope(screened, names)):
        return by_short_cut

    finalists = _ranked_suspects(table, screened, names, settings, is_large=is_large)[:_FINALISTS]
    is_faint = size < _FAINT * usual
    best = min(each(lambda finalist: _refit(screened, finalist, is_faint=is_faint), finalists), key=_misfit)
    if is_large:
        best = _refit(table, best, is_faint=False)

    left = table.left(best.changes)[ENGINE] if best.left is None else best.left
    rest = _typical_size(left)
    if rest <= _NEARLY_ALL * size:
        return best
    if rest > _AT_THE_FLOOR * usual or best.misfit >= misfit(errors[ENGINE]):
        return None
    rivals = [name for name in (*names, *suspects.DECOYS) if name != best.name and name in (*settings, *names)]
    if best.interval and rest > size / _LARGE and _still_leans(table, best, left, rivals):
        return None
    return best


def _ranked_suspects(
    table: Table, screened: Table, names: list[str], settings: Mapping[str, float], *, is_large: bool
) -> list[Explanation]:
    """A first estimate for each suspect, the best first. They are compared on ``screened``, a part of ``table``."""
    rounds = 1 if is_large else 0
    others = list(_discrete(screened, settings, is_large=is_large))
    continuous = each(lambda name: _fit(screened, _start(screened, name, is_large=is_large), rounds=rounds), names)
    for filter_ in _FILTERS:
        filtered = _fit(table, _tried(table, suspects.TEMPERATURE, {suspects.TEMPERATURE: 1.0, **filter_}))
        if is_large:  # compare it with the others on the same sequences
            filtered = replace(filtered, misfit=misfit(screened.left(filtered.changes)[ENGINE]))
        others.append(filtered)
    # A filter always fits a little of the noise, so it must do clearly better than the temperature alone.
    temperature = continuous[0]
    clearly_better = [suspect for suspect in others if suspect.misfit < 0.9 * temperature.misfit]
    return sorted([*continuous, *clearly_better], key=_misfit)


def _by_the_nearest_slope(table: Table, names: list[str]) -> Explanation | None:
    """Fit only the setting whose small change is most like the error. That takes a tenth of the passes.

    No rival has been tried, so the fit must leave no more than healthy runs have, and lean nowhere else.
    """
    nearest = min(each(lambda name: _fit(table, _tried(table, name, {name: 1.0}), rounds=0), names), key=_misfit)
    best = _fit(table, nearest)
    assert best.left is not None
    leaves_only_noise = _typical_size(best.left) <= _FAINT * _typical_size(table.left({})[FLOOR])
    rivals = [name for name in names if name != best.name]
    return best if leaves_only_noise and not _still_leans(table, best, best.left, rivals) else None


def _typical_size(errors: Floats) -> float:
    return float(np.median(sizes(errors)))


def _misfit(explanation: Explanation) -> float:
    return explanation.misfit


def _tried(table: Table, name: str, changes: Changes) -> Explanation:
    """The suspect with exactly these changes, without a fit."""
    return Explanation(name, changes, misfit(table.left(_without_neutral(changes))[ENGINE]))


def _without_neutral(changes: Changes) -> Changes:
    return {name: value for name, value in changes.items() if value != 1 or name not in _CONTINUOUS}


def _start(table: Table, name: str, *, is_large: bool) -> Explanation:
    """The best factor for a fit to start from."""
    factors = (1.0, *_CONTINUOUS[name]) if is_large else (1.0,)
    return min(each(lambda factor: _tried(table, name, {name: factor}), factors), key=_misfit)


def _discrete(table: Table, settings: Mapping[str, float], *, is_large: bool) -> Iterator[Explanation]:
    """The suspects that are either right or grossly wrong, at each value that engines are known to give them."""
    window = settings.get(suspects.WINDOW, 1)
    wrong_values = {
        suspects.ATTENTION_CAP: [0.0],
        suspects.FINAL_CAP: [0.0],
        suspects.WINDOW: [0.0, 0.5, 2.0, 1 - 1 / window, 1 + 1 / window],
    }
    wrong_values = {name: values for name, values in wrong_values.items() if name in settings}
    if is_large:
        wrong_values |= {suspects.SHIFT: [-1.0, 1.0], suspects.BOS: [-1.0, 1.0]}
    for name, values in wrong_values.items():
        for value in values:
            with contextlib.suppress(NotRun):
                yield _tried(table, name, {name: value})


def _refit(table: Table, start: Explanation, *, is_faint: bool) -> Explanation:
    """A finalist's full fit on this table. For a faint error, the first estimate is as good as any."""
    if not start.interval:
        return _tried(table, start.name, start.changes)
    if is_faint and abs(math.log(start.factor)) < _LINEAR:
        return start
    return _fit(table, start)


def _fit(table: Table, start: Explanation, rounds: int = _ROUNDS) -> Explanation:
    """Newton's method on the logarithm of the factor. With no further rounds, the misfit is that of a straight line."""
    name = start.name
    factor = start.factor
    for _ in range(1 + rounds):
        moves = bias.direction(table, name, factor, start.beside)
        left = table.left(_without_neutral({name: factor} | start.beside))[ENGINE]
        step = slope(left, moves[ENGINE], table.groups)
        change = float(np.clip(step.value, -1, 1))
        factor *= math.exp(change)
        left = left - change * moves[ENGINE]
        negligible = max(step.error, _LINEAR if step.error > _ROUGH else 1e-4)
        if abs(change) < negligible:
            break
    # Noise has a bias of its own. The floor shows it, and the engine has it in proportion to its noise.
    floor = table.left({})[FLOOR]
    floors_slope = slope(floor, moves[FLOOR], table.groups)
    share = min(1.0, (_typical_size(left) / max(_typical_size(floor), 1e-9)) ** 2)
    noise = float(np.clip(share * floors_slope.value, -0.1, 0.1))
    reach = min(step.reach(1.96) + abs(noise) + calibration.HARMLESS_CHANGE, 10.0)
    interval = factor * math.exp(-reach), factor * math.exp(reach)
    return Explanation(name, {name: factor} | start.beside, misfit(left), interval, left)


def _still_leans(table: Table, best: Explanation, left: Floats, rivals: list[str]) -> bool:
    """Whether the error that a suspect leaves points to a rival.

    Directions overlap, so another fault can pass for the suspect.
    """
    own, *directions = each(lambda name: bias.direction(table, name), [best.name, *rivals])
    for direction in directions:
        apart = bias.apart(direction, [own])
        if bias.along(table, apart, 0.0, left).is_beyond(_LEANS):
            return True
    return False
