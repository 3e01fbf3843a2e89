"""How fast a run goes: the time that is left, and which checks still fit into ``--minutes``."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterable, Mapping
from typing import Any

from inferdiff.core.options import Options
from inferdiff.core.results import ASKED_OF, NO_TIME, Result
from inferdiff.runner import order

Check = Mapping[str, Any]
"""It has the fields of a result."""
_FOR_THE_REPORT = 0.03
_FEWEST = 3
"""Checks with a verdict, before their times say anything."""
_SLOW_UNIT = 5.0
"""The seconds that a unit of cost is taken to need until then."""
_OFTEN_LEFT_OUT = 15
"""The cost from which a profile may leave a check out, so that it does not count towards the time left."""


class Pace:
    def __init__(self, options: Options) -> None:
        self._options = options
        started, minutes = options.started or time.time(), options.minutes
        self._deadline = None if minutes is None else started + 60 * minutes * (1 - _FOR_THE_REPORT)
        self._units: list[float] = []
        self._answered: set[tuple[str, ...]] = set()
        self._refused: set[str] = set()

    def saw(self, result: Result) -> None:
        check = vars(result) | result.details.get(ASKED_OF, {})
        if result.verdict != "not-run":
            self._units.append(result.seconds / order.cost(check))
            self._answered |= self.areas(check)
        elif result.kind != NO_TIME:
            self._refused.add(result.check)

    def areas(self, check: Check) -> set[tuple[str, ...]]:
        """Each of these gets one verdict, however short the time: a model's suites, and the dtypes that were named."""
        where = check["model"], check["engine"], check["device"]
        return {(*where, check["suite"]), *[(*where, check["dtype"])] * (check["dtype"] in self._options.dtypes)}

    def has_time_for(self, check: Check) -> bool:
        if self._deadline is None or not self.areas(check) <= self._answered:
            return True
        return time.time() + order.cost(check) * (self._unit or 0) < self._deadline

    def is_up(self) -> bool:
        return self._deadline is not None and time.time() > self._deadline

    def is_short(self, waiting: Iterable[Check]) -> bool:
        """Whether the checks that wait need all the time that there is."""
        if self._deadline is None:
            return False
        return time.time() + self._cost_of(waiting) * (self._unit or _SLOW_UNIT) > self._deadline

    def seconds_left(self, waiting: Iterable[Check]) -> float | None:
        limits = [self._unit and self._unit * self._cost_of(waiting), self._deadline and self._deadline - time.time()]
        return min((max(0.0, each) for each in limits if each is not None), default=None)

    @property
    def _unit(self) -> float | None:
        return statistics.median(self._units[-20:]) if len(self._units) >= _FEWEST else None

    def _cost_of(self, waiting: Iterable[Check]) -> float:
        """Most variants of a check need another device, so those of the attention suite count once."""
        likely = {
            (
                *self.areas(each),
                each["dtype"],
                order.name_of(each) if each["suite"] == "attention" else each["check"],
            ): cost
            for each in waiting
            if each["check"] not in self._refused and (cost := order.cost(each)) < _OFTEN_LEFT_OUT
        }
        return sum(likely.values())
