"""What a check has seen so far. It becomes the result, whatever the verdict."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from inferdiff.core.compared import BY_POSITION, MIN_POSITIONS, OUTPUT, Against, Aspect, Compared
from inferdiff.core.errors import Finding
from inferdiff.core.interfaces import Reference
from inferdiff.core.measure import Measure
from inferdiff.core.time_limit import TimeLimit
from inferdiff.core.trace import Trace

_MOST_UNUSUAL = 8


@dataclass(frozen=True)
class Unusual:
    """A trace that is within the limits, but further from its reference than healthy ones get."""

    reference: Reference
    trace: Trace
    multiple: float


@dataclass
class Evidence:
    cases: int = 0
    compared: Counter[tuple[Aspect, Against]] = field(default_factory=Counter)
    """How many items were compared, by ``record``. A check passes by these alone."""
    multiples: dict[str, float] = field(default_factory=dict)
    visible_errors: list[float] = field(default_factory=list)
    """For each comparison, the error that would have shown if most of its positions had it."""
    unseen: float = 0.0
    """The error that would have shown at any single position."""
    paths: dict[str, None] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)
    generations: list[dict[str, Any]] = field(default_factory=list)
    summary: str | None = None
    """A pass's reason in the check's own words, in place of its counts. It decides nothing."""
    incomplete: str | None = None
    """Why a check that has measurements to show reaches no verdict."""
    details: dict[str, Any] = field(default_factory=dict)
    """Measurements that the report shows, whatever the verdict."""
    about: dict[str, Any] = field(default_factory=dict)
    """Replaces the model and engine of the result, where a check finds that it speaks of the original."""
    finding: Finding | None = None
    """The check's finding. It is kept here so that it survives Ctrl-C during its diagnosis."""
    accepts: Callable[[Finding], bool] = lambda finding: False
    """Whether the user has accepted a finding. Such a one is not shrunk or localised again."""
    repeats: Callable[[Finding], bool] = lambda finding: False
    """Whether a sweep has diagnosed a finding of the same known issue in this model. Another would add nothing."""
    earlier: list[dict[str, Any]] = field(default_factory=list)
    """The stored inputs of this check's findings in the run before. They run first."""
    one_case: bool = False
    """Whether only the last fixed case runs, which is the largest. Each further shape would be compiled anew."""
    time_limit: TimeLimit = field(default_factory=TimeLimit)
    unusual: list[Unusual] = field(default_factory=list)
    has_unjudged_scores: bool = False
    """Whether the reference has postponed a comparison of scores."""

    @property
    def is_red(self) -> bool:
        """Whether there is a finding that the user has not accepted."""
        return self.finding is not None and not self.accepts(self.finding)

    def time_is_up(self) -> bool:
        return self.time_limit.is_up()

    def note(self, text: str) -> None:
        self.notes[text] = None

    def record(self, what: Aspect, against: Against, count: int = 1) -> None:
        """Count items that an assertion has just held against their reference, whether they agreed or not."""
        if count > 0:
            self.compared[what, against] += count

    def count(self, *aspects: Aspect) -> int:
        return sum(count for (what, _), count in self.compared.items() if what in aspects)

    @property
    def positions(self) -> int:
        return self.count(*BY_POSITION)

    def is_enough(self, positions: int = MIN_POSITIONS) -> bool:
        """Whether the records can carry a pass. The model's output needs so many positions, and the rest one item."""
        return self.count(*OUTPUT) >= positions or any(what not in OUTPUT for what, _ in self.compared)

    def keep_unusual(self, unusual: Unusual) -> None:
        if len(self.unusual) < _MOST_UNUSUAL:
            self.unusual.append(unusual)

    def saw(self, measure: Measure) -> None:
        multiple = math.inf if math.isnan(measure.multiple) else measure.multiple
        self.multiples[measure.kind] = max(self.multiples.get(measure.kind, 0.0), multiple)
        self.unseen = max(self.unseen, measure.unseen or 0.0)

    @property
    def what_would_show(self) -> str:
        most = statistics.median(self.visible_errors)
        sentence = f"An error of {most:.2g} at most positions would have shown"
        if self.unseen > most:
            sentence += f", and one of {self.unseen:.2g} at a single position"
        return f"{sentence}."

    def measured(self, measures: Sequence[Measure]) -> None:
        """Keep the errors of one sequence, and the size of an error that would have shown in it."""
        telling = [measure for measure in measures if measure.by_position] or measures
        self.visible_errors.append(min(measure.limit * measure.floor for measure in telling))
        for measure in measures:
            self.saw(measure)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """A context in which the evidence is empty. All that is recorded within it is thrown away."""
        before = vars(self)
        self.__dict__ = vars(Evidence(accepts=self.accepts))
        try:
            yield
        finally:
            self.__dict__ = before

    def result_fields(self) -> dict[str, Any]:
        return {
            "compared": [
                Compared(what=str(what), against=str(against), count=count)
                for (what, against), count in self.compared.items()
            ],
            "cases": self.cases or int(bool(self.compared)),
            "positions": self.positions,
            "multiples": {kind: finite(round(value, 3)) for kind, value in self.multiples.items()},
            "sensitivity": float(f"{statistics.median(self.visible_errors):.3g}") if self.visible_errors else None,
            "paths": list(self.paths),
            "notes": list(self.notes),
            "generations": self.generations,
        }


def finite(value: float | None) -> float | None:
    """The value if it is finite, or else ``None``. JSON has no NaN and no infinity."""
    return value if value is not None and math.isfinite(value) else None
