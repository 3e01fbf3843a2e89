"""The pooled evidence of one check, and its verdict."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np

from inferdiff.checks.comparison import Comparison
from inferdiff.checks.pooled import bias, naming, wording
from inferdiff.checks.pooled.bias import Bias
from inferdiff.checks.pooled.samples import ENGINE, Sample, Table, sample_of
from inferdiff.core import suspects, tags
from inferdiff.core.budget import Budget, OutOfTime
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NotRun, Undecided
from inferdiff.core.interfaces import Reference
from inferdiff.core.measure import Measure
from inferdiff.core.recorder import short
from inferdiff.core.trace import Floats, Ints, Trace
from inferdiff.core.words import plural
from inferdiff.judge import calibration, rounding
from inferdiff.judge.regression import sizes

PROBED = 8192
"""Positions. Those beyond count for the size, the worst position and the offset, but cost no further passes."""
_ALWAYS = (suspects.TEMPERATURE, suspects.ROPE_BASE, suspects.ATTENTION_SCALE)
"""Are tested in every run. The others are tried only on a finding, unless passes are cheap."""
_THOROUGH = (suspects.EPSILON, *suspects.DECOYS)
_MANY = 200
_SUGGESTIVE, _SUSPICIOUS = 1.0, 3.3
"""Standard errors by which a bias lies beyond what is harmless. The first asks for more positions. Without time for
those, the second leaves the run without a verdict."""


class _WithinBudget:
    """A reference that starts no pass with other settings once the budget is spent."""

    def __init__(self, reference: Reference, budget: Budget) -> None:
        self._reference, self._budget = reference, budget

    def altered(self, trace: Trace, name: str, value: float, rows: Ints, ids: Ints) -> Floats:
        self._budget.check()
        return self._reference.altered(trace, name, value, rows, ids)


class Pool:
    def __init__(self, judge: Comparison, who: str = "The engine") -> None:
        self._judge, self._who = judge, who
        self.samples: list[Sample] = []
        self.positions = 0
        self.was_cut_short = False
        """Whether ``--minutes`` ended the gathering."""

    def add(self, trace: Trace, kept: Ints | None = None, name: str = "") -> None:
        """``kept`` are the positions to judge, if not all."""
        self.samples.append(sample := sample_of(self._judge, trace, kept, name, ranks=self.positions < PROBED))
        self.positions += len(sample.kept)

    @property
    def is_clear(self) -> bool:
        """Whether more positions would hardly change the verdict."""
        if any(each.exceeded for each in self._measures()):
            return True
        biases = self._biases()
        if self._leans(biases):
            return True
        suggestive = any(each.excess > _SUGGESTIVE * each.engine.error for each in biases.values())
        return not suggestive and not self._is_unusual

    @property
    def is_suspicious(self) -> bool:
        """Whether the error is of a size, or leans to a degree, that healthy runs do not reach."""
        return self._is_unusual or any(each.is_beyond(_SUSPICIOUS) for each in self._biases().values())

    @property
    def is_plainly_wrong(self) -> bool:
        """Whether the error is so large that the few sequences so far are enough for a finding."""
        return any(each.exceeded for each in self._measures()) or (self._is_unusual and self._leans(self._biases()))

    @property
    def _is_unusual(self) -> bool:
        typical = next(self._measures())
        return not self.samples[0].floor.is_fine and typical.multiple > calibration.UNUSUAL[typical.kind]

    def record(self) -> list[Measure]:
        """Put the positions and the size of their errors into the evidence. This takes no pass of the reference."""
        evidence, measures = self._judge.evidence, list(self._measures())
        evidence.cases = len(self.samples)
        evidence.record(Aspect.SCORES, Against.MODEL, self.positions)
        evidence.paths |= dict.fromkeys(each.trace.path for each in self.samples)
        for measure in measures:
            evidence.saw(measure)
        evidence.visible_errors.append(measures[0].limit * measures[0].floor)
        return measures

    def conclude(self, *, names: bool = True) -> None:
        """Raises a finding, with its cause if it ``names`` one. Otherwise the evidence says what would have shown."""
        evidence, measures = self._judge.evidence, self.record()
        wrong = next((each for each in measures if each.exceeded), None)
        biases = {} if wrong else self._biases()
        evidence.details["pooled"] = {"visible": {name: short(each.visible) for name, each in biases.items() if name}}
        if wrong:
            raise self._finding(wrong, names)
        if self._leans(biases):
            raise self._finding(None, names)
        if self.was_cut_short and self.is_suspicious:
            raise Undecided.of_size(measures[0].multiple)
        visible = {name: math.expm1(each.visible) for name, each in biases.items() if name and each.visible < 1}
        changes = ", ".join(f"{share:.1%} in the {name}" for name, share in visible.items() if name in _ALWAYS)
        evidence.summary = f"Over {plural(self.positions, 'position')}, the error is that of rounding. "
        evidence.summary += evidence.what_would_show + f" So would a change of {changes}." * bool(changes)

    def require_no_bias(self) -> None:
        """For sequences that have each been judged on their own."""
        if self.samples and self._leans(self._biases()):
            raise self._finding(None, True)

    @staticmethod
    def _leans(biases: dict[str, Bias]) -> bool:
        return any(each.is_beyond(calibration.BIAS_Z) for each in biases.values())

    def _table(self, *, probed: bool = False) -> Table:
        return Table((each for each in self.samples if each.ranked or not probed), self._judge.sides.reference)

    @cached_property
    def _settings(self) -> dict[str, float]:
        with contextlib.suppress(NotRun):
            return self._judge.sides.reference.settings()
        return {}

    def _biases(self) -> dict[str, Bias]:
        """The offset has no name. In float32 the size alone shows far smaller faults than are harmless here."""
        if self.samples[0].floor.is_fine:
            return {}
        found, probed = {"": bias.offset(self._table())}, self._table(probed=True)
        inputs = self._judge.sides.inputs
        for name in (*_ALWAYS, *_THOROUGH * inputs.effort.probes_layers):
            if name == suspects.TEMPERATURE or name in self._settings:
                rounded = [each for each in _ALWAYS if each in found and name in _THOROUGH]
                with contextlib.suppress(NotRun):
                    found[name] = bias.of_setting(probed, name, rounded, truncates=inputs.info.truncates)
        return found

    def _measures(self) -> Iterator[Measure]:
        """The typical position, and the worst."""
        table, floor = self._table(), self.samples[0].floor
        multiples, noise = sizes(table.left({})[ENGINE]), table.noise[:, 0]
        evidence = "top-k" if self.samples[0].ids.shape[-1] > 1 else "token"
        typical, usual = float(np.median(multiples)), float(np.median(noise))
        size, kind = typical * usual, "pooled/size" if len(multiples) >= _MANY else f"{evidence}/median"
        what = f"Over {len(multiples):,} positions, the log-probabilities are off by a median of {size:.2g}."
        yield rounding.measure(kind, size, usual, floor, what)
        limit = rounding.limit_of_the_worst(floor.limit(f"{evidence}/worst"), len(multiples))
        worst = [self._worst(number, limit) for number in range(len(self.samples))]
        unseen = max(each.unseen or 0.0 for each in worst)
        yield replace(max(worst, key=lambda each: each.multiple), unseen=unseen)

    def _worst(self, number: int, limit: float) -> Measure:
        sample = self.samples[number]
        errors = np.nan_to_num(sizes((sample.scores - sample.truth)[ENGINE]), nan=np.inf, posinf=np.inf)
        noise = sample.noise[:, 0]
        if sample.routes and np.isfinite(errors).all() and (errors > limit * noise).any():
            sample.flips = sample.flips or self._judge.floor_with_flips(sample.trace)
            noise = sample.flips.logprob[sample.kept]
        at = int((errors / noise).argmax())
        where = f"token {sample.kept[at] + 1} of {sample.name or f'sequence {number + 1:,}'}"
        what = f"The log-probabilities are off by {errors[at]:.2g} at {where}."
        unseen = None if sample.routes else float((limit * noise + errors).max())
        return Measure("pooled/worst", float(errors[at] / noise[at]), limit, float(noise[at]), what, None, unseen)

    def _finding(self, what: Measure | None, names: bool) -> Finding:
        """Without a measure, it is of a bias."""
        over = f"Over {plural(self.positions, 'position')}"
        finding = Finding("scores", what or f"{over}, the log-probabilities have a bias that rounding does not give.")
        finding.tags.add(tags.POOLED)
        self._judge.explain(finding, self.samples[0].trace)
        if not names or "not-finite" in finding.tags:
            return finding
        limit = self._judge.evidence.time_limit
        budget = Budget(limit.seconds_for_a_cause)
        probed = (sample for sample in self.samples if sample.ranked)
        table = Table(probed, cast(Reference, _WithinBudget(self._judge.sides.reference, budget)))
        try:
            found = naming.explain(table, self._settings, is_in_a_hurry=limit.is_short())
        except OutOfTime:
            finding.hint = "--minutes left no time to look for the cause. A longer run tries the usual ones."
            return finding
        except NotRun as reason:
            finding.hint = f"The usual causes could not be tried: {reason}."
            return finding
        if found:
            settings = self._settings | {suspects.TEMPERATURE: self.samples[0].trace.temperature}
            finding.hint = wording.sentence(self._who, found, settings)
            finding.diagnosis["suspect"] = wording.stored(self._table(probed=True), found, settings)
        else:
            finding.hint = "No single wrong setting, such as the RoPE base or a temperature, explains the error."
        return finding
