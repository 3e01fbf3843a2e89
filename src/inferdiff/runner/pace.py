"""How fast a run goes: the time that is left, and which checks still fit into ``--minutes``."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from inferdiff.core.options import Options
from inferdiff.core.results import ASKED_OF, NO_TIME, Result
from inferdiff.core.target import ANY_DTYPE
from inferdiff.core.time_limit import TimeLimit
from inferdiff.runner.cost import Cost

Check = Mapping[str, Any]
"""A planned check, as the fields of a result."""
Waiting = Iterable[tuple[Check, Cost]]
"""The checks that still need time."""
Area = tuple[str, ...]

# The times of a ``TimeLimit``, as shares of --minutes.
_DEADLINE = 0.9
_CUTOFF = 1.0
_LAST_MOMENT = 1.12
_RECENT = 20
"""The rate is that of so many of the latest checks."""
_SLOW_RATE = 5.0
"""The seconds that a unit of cost is taken to need before any check has been timed."""
_OUTPUT = "output"


class Pace:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._limit = TimeLimit()
        if options.minutes is not None:
            start = options.started or time.time()
            seconds = 60 * options.minutes
            self._limit = TimeLimit(
                deadline=start + _DEADLINE * seconds,
                cutoff=start + _CUTOFF * seconds,
                last_moment=start + _LAST_MOMENT * seconds,
            )
        self._timed: list[tuple[float, float]] = []
        """The seconds and the cost of each check that has run."""
        self._running: tuple[float, float] | None = None
        """When the current check began, and its cost."""
        self._answered: set[Area] = set()
        self._refused: set[str] = set()

    def starts(self, cost: Cost) -> None:
        self._running = time.time(), cost.total()

    def saw(self, result: Result, cost: Cost, loading: float = 0.0) -> None:
        """Note a result. ``loading`` is how many of its seconds went into loading the model, which happens once."""
        check = vars(result) | result.details.get(ASKED_OF, {})
        self._running = None
        if result.has_a_verdict:
            self._answered |= self._areas(check, output=result.judges_the_output and result.dtype != ANY_DTYPE)
        if result.verdict == "pass" and result.dtype != ANY_DTYPE:  # a finding's time goes to its diagnosis
            self._timed.append((result.seconds - loading, cost.total(result.cases)))
        elif result.verdict == "not-run" and result.kind != NO_TIME:
            self._refused.add(result.check)

    def awaits(self, check: Check, *, compares_output: bool) -> None:
        """Note a check whose verdict will come after a sweep. Others are no longer needed in its place."""
        self._running = None
        self._answered |= self._areas(check, output=compares_output)

    def is_needed(self, check: Check, *, compares_output: bool) -> bool:
        """Whether it could give a first verdict that the run cannot do without. Such a check runs even in overtime."""
        return not self._areas(check, output=compares_output) <= self._answered

    def has_time_for(self, cost: Cost) -> bool:
        """Whether a check of this cost would reach its first verdict in time."""
        return cost.units * (self._finished_rate() or 0.0) < self._limit.seconds_left

    def limit(self, waiting: Waiting) -> TimeLimit:
        """The time limit of the next check."""
        cost = self._cost_of(waiting) if self._options.minutes else 0.0
        return replace(self._limit, is_short=lambda: cost * (self._rate() or _SLOW_RATE) > self._limit.seconds_left)

    def seconds_left(self, waiting: Waiting) -> float | None:
        """An estimate from the rate so far, or ``None`` without one. It is negative once ``--minutes`` have passed."""
        estimates = [self._limit.cutoff - time.time()] if self._options.minutes else []
        if rate := self._rate():
            spent = time.time() - self._running[0] if self._running else 0.0
            estimates.append(max(0.0, rate * self._cost_of(waiting) - spent))
        return min(estimates, default=None)

    def _areas(self, check: Check, *, output: bool) -> set[Area]:
        """The parts of a run that get one verdict, however short the time.

        They are each model, its output, the suites and dtypes that the user named, and the suites that run no weights.
        Those are fast, and find what no comparison of scores can.
        """
        model = check["model"], check["engine"], check["device"]
        areas: set[Area] = {model}
        if output:
            areas.add((*model, _OUTPUT))
        if self._options.names(check["suite"]) or check["dtype"] == ANY_DTYPE:
            areas.add((*model, check["suite"]))
        if check["dtype"] in self._options.dtypes:
            areas.add((*model, check["dtype"]))
        return areas

    def _finished_rate(self) -> float | None:
        """The seconds for a unit of cost, in the checks that have ended."""
        recent = self._timed[-_RECENT:]
        return sum(seconds for seconds, _ in recent) / sum(cost for _, cost in recent) if recent else None

    def _rate(self) -> float | None:
        """The seconds for a unit of cost. An overdue check raises it, so estimates grow when an engine slows down."""
        rate = self._finished_rate()
        if rate is None or self._running is None:
            return rate
        start, cost = self._running
        return max(rate, (time.time() - start) / (2 * cost))

    def _cost_of(self, waiting: Waiting) -> float:
        """The units of the waiting checks, without those that an earlier model or dtype has refused."""
        units = {}
        for check, cost in waiting:
            if check["check"] not in self._refused:
                name = cost.group or check["check"]
                units[check["model"], check["engine"], check["device"], check["dtype"], name] = cost.total()
        return sum(units.values())
