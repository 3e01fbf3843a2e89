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
from inferdiff.checks.pooled import naming, wording
from inferdiff.checks.pooled.bias import Bias, a_step_from, offset, towards_setting
from inferdiff.checks.pooled.samples import ENGINE, Sample, Table, sample_of
from inferdiff.core import suspects, tags
from inferdiff.core.budget import Budget, OutOfTime
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.deferral import FOR_A_CAUSE, each
from inferdiff.core.errors import Finding, NotRun, Postponed, Undecided
from inferdiff.core.interfaces import Reference, is_streamed
from inferdiff.core.measure import Measure
from inferdiff.core.recorder import short
from inferdiff.core.trace import Floats, Ints, Trace
from inferdiff.core.words import plural
from inferdiff.judge import calibration, rounding
from inferdiff.judge.floor import is_fine
from inferdiff.judge.regression import sizes

PROBED = 8192
"""The positions on which other settings are tried.

Those beyond count for the size, the worst position and the offset, but cost no further passes.
"""
_ALWAYS = (suspects.TEMPERATURE, suspects.ROPE_BASE, suspects.ATTENTION_SCALE)
"""The settings whose bias every run tests."""
_THOROUGH = (suspects.EPSILON, *suspects.DECOYS)
"""The settings that are tried only on a finding, unless passes are cheap."""
_OFFSET = ""
"""Stands among the names of settings for a shift of all log-probabilities alike."""
_MANY_POSITIONS = 200
"""From so many on, the median error is held to the tighter limit of a pool."""
_SUGGESTIVE = 1.0
"""A bias that is so many standard errors beyond what is harmless asks for more positions."""
_SUSPICIOUS = 3.3
"""Without time for more positions, a bias that is so many standard errors beyond leaves the run without a verdict."""


class _WithinBudget:
    """A reference that starts no pass with other settings once the budget is spent."""

    def __init__(self, reference: Reference, budget: Budget) -> None:
        self._reference = reference
        self._budget = budget

    def altered(self, trace: Trace, name: str, value: float, rows: Ints, ids: Ints) -> Floats:
        self._budget.check()
        return self._reference.altered(trace, name, value, rows, ids)


class Pool:
    """Many sequences judged together, which shows errors that are too small for any one of them."""

    def __init__(self, judge: Comparison, who: str = "The engine") -> None:
        """``who`` is how a finding's hint names the engine."""
        self._judge = judge
        self._who = who
        self.samples: list[Sample] = []
        self.positions = 0
        self._postponed_positions = 0
        self.was_cut_short = False
        """Whether ``--minutes`` ended the gathering."""

    def add(self, trace: Trace, kept: Ints | None = None, name: str = "") -> None:
        """Rescore a trace and keep a sample of it. ``kept`` are the positions to judge, if not all."""
        is_probed = self.positions + self._postponed_positions < PROBED
        try:
            sample = self._sample_of(trace, kept, name, is_probed=is_probed)
        except Postponed:
            self._postponed_positions += len(trace.tokens if kept is None else kept)
            self._expect(trace, is_probed=is_probed)
            raise
        self.samples.append(sample)
        self.positions += len(sample.kept)

    def _sample_of(self, trace: Trace, kept: Ints | None, name: str, *, is_probed: bool) -> Sample:
        """A check that waits for sweeps gets the same traces in each run, and need not work out their samples anew."""
        samples = self._judge.deferral.kept
        key = trace, is_probed
        sample: Sample = samples.get(key) or sample_of(self._judge, trace, kept, name, ranks=is_probed)
        if trace.logits is None:  # or else it is large, and new in each run
            samples[key] = sample
        return sample

    def _expect(self, trace: Trace, *, is_probed: bool) -> None:
        """Have the sweep that rescores a trace also run the passes that its biases take."""
        reference = self._judge.sides.reference
        assert is_streamed(reference)
        names = self._names_of_biases if is_probed and not is_fine(trace.precision) else ()
        reference.expect(trace, [(name, a_step_from(name)) for name in names if name in self._settings])

    @property
    def _names_of_biases(self) -> tuple[str, ...]:
        return (*_ALWAYS, *_THOROUGH) if self._judge.sides.inputs.effort.probes_layers else _ALWAYS

    @property
    def is_clear(self) -> bool:
        """Whether more positions would hardly change the verdict."""
        if self._exceeds_a_limit:
            return True
        biases = self._biases()
        if _any_is_a_fault(biases):
            return True
        is_suggestive = any(bias.excess > _SUGGESTIVE * bias.engine.error for bias in biases.values())
        return not is_suggestive and not self._is_unusual

    @property
    def is_suspicious(self) -> bool:
        """Whether the error is of a size, or leans to a degree, that healthy runs do not reach."""
        return self._is_unusual or any(bias.is_beyond(_SUSPICIOUS) for bias in self._biases().values())

    @property
    def is_plainly_wrong(self) -> bool:
        """Whether the error is so large that the few sequences so far are enough for a finding."""
        return self._exceeds_a_limit or (self._is_unusual and _any_is_a_fault(self._biases()))

    @property
    def _exceeds_a_limit(self) -> bool:
        return any(measure.exceeded for measure in self._measures())

    @property
    def _is_unusual(self) -> bool:
        typical = next(self._measures())
        return not self.samples[0].floor.is_fine and typical.multiple > calibration.UNUSUAL[typical.kind]

    def record(self) -> list[Measure]:
        """Put the positions and the size of their errors into the evidence. This takes no pass of the reference."""
        evidence = self._judge.evidence
        typical, worst = self._measures()
        evidence.cases = len(self.samples)
        evidence.record(Aspect.SCORES, Against.MODEL, self.positions)
        evidence.paths |= dict.fromkeys(sample.trace.path for sample in self.samples)
        evidence.saw(typical)
        evidence.saw(worst)
        evidence.visible_errors.append(typical.limit * typical.floor)
        return [typical, worst]

    def conclude(self, *, names: bool = True) -> None:
        """Raises a finding, with its cause if it ``names`` one. Otherwise the evidence says what would have shown."""
        evidence = self._judge.evidence
        try:
            measures = self.record()
        except Postponed:  # the worst position waits for flipped experts, and the cause can share that sweep
            typical = next(self._measures())
            if typical.exceeded and names:
                self._finding(typical, names=True)
            raise
        exceeded = next((measure for measure in measures if measure.exceeded), None)
        biases = {} if exceeded else self._biases()
        visible = {name: bias.visible for name, bias in biases.items() if name != _OFFSET}
        evidence.details["pooled"] = {"visible": {name: short(slope) for name, slope in visible.items()}}
        if exceeded or _any_is_a_fault(biases):
            raise self._finding(exceeded, names=names)
        if self.was_cut_short and self.is_suspicious:
            raise Undecided.of_size(measures[0].multiple)
        summary = f"Over {plural(self.positions, 'position')}, the error is that of rounding. "
        summary += evidence.what_would_show
        changes = [
            f"{math.expm1(slope):.1%} in the {name}" for name, slope in visible.items() if name in _ALWAYS and slope < 1
        ]
        if changes:
            summary += f" So would a change of {', '.join(changes)}."
        evidence.summary = summary

    def require_no_bias(self) -> None:
        """Judge only the bias, for sequences whose errors have each been judged on their own."""
        if self.samples and _any_is_a_fault(self._biases()):
            raise self._finding(None, names=True)

    @property
    def _probed(self) -> list[Sample]:
        """The samples on which other settings can be tried."""
        return [sample for sample in self.samples if sample.ranked]

    def _table(self, samples: list[Sample]) -> Table:
        return Table(samples, self._judge.sides.reference)

    @cached_property
    def _settings(self) -> dict[str, float]:
        """The settings that the reference can change, with the model's own values."""
        with contextlib.suppress(NotRun):
            return self._judge.sides.reference.settings()
        return {}

    def _biases(self) -> dict[str, Bias]:
        """The offset, and the bias towards each setting by its name.

        There are none in float32, where the size of the error alone shows far smaller faults than are harmless here.
        """
        if self.samples[0].floor.is_fine:
            return {}
        inputs = self._judge.sides.inputs
        biases = {_OFFSET: offset(self._table(self.samples))}
        probed = self._table(self._probed)
        for name in self._names_of_biases:
            if name in _THOROUGH and _any_is_a_fault(biases):
                break  # each further one takes passes of its own, and the verdict stands
            if name == suspects.TEMPERATURE or name in self._settings:
                rounded = [other for other in _ALWAYS if other in biases] if name in _THOROUGH else []
                with contextlib.suppress(NotRun):
                    biases[name] = towards_setting(probed, name, rounded, truncates=inputs.info.truncates)
        return biases

    def _measures(self) -> Iterator[Measure]:
        """The error at the typical position, and then at the worst."""
        table = self._table(self.samples)
        floor = self.samples[0].floor
        multiples = sizes(table.left({})[ENGINE])
        usual_noise = float(np.median(table.noise[:, 0]))
        size = float(np.median(multiples)) * usual_noise
        scores_kind = "top-k" if self.samples[0].ids.shape[-1] > 1 else "token"
        kind = "pooled/size" if len(multiples) >= _MANY_POSITIONS else f"{scores_kind}/median"
        what = f"Over {len(multiples):,} positions, the log-probabilities are off by a median of {size:.2g}."
        yield rounding.measure(kind, size, usual_noise, floor, what)
        limit = rounding.limit_of_the_worst(floor.limit(f"{scores_kind}/worst"), len(multiples))
        worst_of_each = each(lambda index: self._worst(index, limit), range(len(self.samples)))
        unseen = max(measure.unseen or 0.0 for measure in worst_of_each)
        yield replace(max(worst_of_each, key=lambda measure: measure.multiple), unseen=unseen)

    def _worst(self, index: int, limit: float) -> Measure:
        """The error at the worst position of one sample."""
        sample = self.samples[index]
        errors = np.nan_to_num(sizes((sample.scores - sample.truth)[ENGINE]), nan=np.inf, posinf=np.inf)
        noise = sample.noise[:, 0]
        if sample.routes and np.isfinite(errors).all() and (errors > limit * noise).any():
            sample.flips = sample.flips or self._judge.floor_with_flips(sample.trace)
            noise = sample.flips.logprob[sample.kept]
        worst = int((errors / noise).argmax())
        sequence = sample.name or f"sequence {index + 1:,}"
        what = f"The log-probabilities are off by {errors[worst]:.2g} at token {sample.kept[worst] + 1} of {sequence}."
        unseen = None if sample.routes else float((limit * noise + errors).max())
        multiple = float(errors[worst] / noise[worst])
        return Measure("pooled/worst", multiple, limit, float(noise[worst]), what, None, unseen)

    def _finding(self, exceeded: Measure | None, *, names: bool) -> Finding:
        """The finding of a measure that exceeds its limit or, without one, of a bias."""
        positions = plural(self.positions, "position")
        of_a_bias = f"Over {positions}, the log-probabilities have a bias that rounding does not give."
        finding = Finding("scores", exceeded or of_a_bias)
        finding.tags.add(tags.POOLED)
        self._judge.explain(finding, self.samples[0].trace)
        if names and "not-finite" not in finding.tags:
            self._name_the_cause(finding)
        return finding

    def _name_the_cause(self, finding: Finding) -> None:
        limit = self._judge.evidence.time_limit
        reference = _WithinBudget(self._judge.sides.reference, Budget(limit.seconds_for_a_cause))
        table = Table(self._probed, cast(Reference, reference))
        try:
            with self._judge.deferral.within_rounds(FOR_A_CAUSE):
                explanation = naming.explain(table, self._settings, is_in_a_hurry=limit.is_short())
        except OutOfTime:
            finding.hint = "--minutes left no time to look for the cause. A longer run tries the usual ones."
            return
        except NotRun as reason:
            finding.hint = f"The usual causes could not be tried: {reason}."
            return
        if explanation is None:
            finding.hint = "No single wrong setting, such as the RoPE base or a temperature, explains the error."
            return
        settings = self._settings | {suspects.TEMPERATURE: self.samples[0].trace.temperature}
        finding.hint = wording.sentence(self._who, explanation, settings)
        finding.diagnosis["suspect"] = wording.stored(self._table(self._probed), explanation, settings)


def _any_is_a_fault(biases: dict[str, Bias]) -> bool:
    return any(bias.is_beyond(calibration.BIAS_Z) for bias in biases.values())
