"""How checks wait for a reference that streams its weights, so that one reading of them serves all.

A pass that has not run yet raises ``Postponed``, and is noted. The check goes on to ask for whatever else it can.
Its outcome is then thrown away, and it runs again after the sweep. A server's replies come from a tape that time.
"""

from __future__ import annotations

import contextlib
import enum
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from inferdiff.core.errors import NotRun, OutOfReads, Postponed

T = TypeVar("T")
Item = TypeVar("Item")

# For how many sweeps a check may have waited in all, and still ask for more in a step of its diagnosis.
FOR_SHRINKING = 4
FOR_LOCALISING = 6
FOR_A_CAUSE = 8
_MOST_GUESSES = 16
"""The passes that shrinking asks for in one round. All tries after one that still fails are in vain."""


class Sweeper(Protocol):
    """A reference that streams."""

    def sweep(self, passes: Sequence[Any]) -> None:
        """Run these passes together, and keep what they give."""

    def forget(self) -> None:
        """Drop all that it has kept."""


Wanted = list[tuple[Sweeper, Any]]
"""Passes that have been asked for, each with the reference that is to run it."""


class Asking(enum.Enum):
    """What becomes of a pass that has not run yet."""

    AT_ONCE = enum.auto()
    LATER = enum.auto()
    REFUSED = enum.auto()


class Deferral:
    """The state of one subject's waiting. With a reference that is in memory, nothing ever asks it."""

    def __init__(self, *, limits_rounds: bool = True) -> None:
        """Unless it ``limits_rounds``, a diagnosis gets as many sweeps as it asks for."""
        self._limits_rounds = limits_rounds
        self.asking = Asking.AT_ONCE
        self.round = 0
        """For how many sweeps the current check has waited."""
        self.wanted: Wanted = []
        """What the current run of that check lacks. If there is any, its outcome is not final."""
        self.kept: dict[Hashable, Any] = {}
        """What that check has worked out from passes, for its later runs."""
        self.answers = 0
        """How many passes that run has been given."""
        self.refusals = 0
        self.misses = 0
        """How often a pass has been postponed or refused, in all runs."""
        self.sweepers: list[Sweeper] = []
        self.is_recording = False
        """Whether no sweep is to come. A check must then send all that any scores could make it send."""
        self._is_final = False

    @property
    def must_wait(self) -> bool:
        """Whether the current check is to run again after the next sweep."""
        return bool(self.wanted) and not self._is_final

    def found(self, *, is_fatal: bool, is_red: bool) -> None:
        """Note that the check has a finding. A red one is reported without waiting if no pass had a part in it."""
        self._is_final = is_red and (is_fatal or not self.answers)

    def ends_a_search(self) -> bool:
        """Whether a search for smaller cases should stop, since its tries lack the passes that they need."""
        return not self._is_final and (self.refusals > 0 or len(self.wanted) > _MOST_GUESSES)

    def start(self, round_: int, asking: Asking, kept: dict[Hashable, Any] | None = None) -> None:
        """Begin one run of a check."""
        self.kept = {} if kept is None else kept
        self.round = round_
        self.asking = asking
        self.wanted = []
        self.answers = self.refusals = 0
        self._is_final = False

    def ask(self, sweeper: Sweeper, passes: Sequence[Any]) -> None:
        """Have these passes run. Raises ``Postponed`` or ``OutOfReads`` unless that happens at once."""
        if self.asking is Asking.AT_ONCE:
            sweeper.sweep(passes)
            return
        self.misses += 1
        if self.asking is Asking.LATER:
            self.wanted += [(sweeper, wanted) for wanted in passes]
            raise Postponed("the reference has not scored this yet")
        self.refusals += 1
        raise OutOfReads("it would take another reading of the model's weights, which --diagnose allows")

    @contextlib.contextmanager
    def switched(self, asking: Asking) -> Iterator[None]:
        before = self.asking
        self.asking = asking
        try:
            yield
        finally:
            self.asking = before

    def within_rounds(self, rounds: int) -> contextlib.AbstractContextManager[None]:
        """A context for work that a verdict can do without. Once the check has waited so often, passes are refused."""
        is_over = self._limits_rounds and self.asking is Asking.LATER and self.round >= rounds
        return self.switched(Asking.REFUSED if is_over else self.asking)

    def until_answered(self, work: Callable[[], T]) -> T:
        """The outcome of ``work``, which is repeated after a sweep for as long as it lacks any pass."""
        earlier = self.wanted
        try:
            while True:
                self.wanted = []
                try:
                    with self.switched(Asking.LATER):
                        outcome = work()
                except NotRun:
                    if not self.must_wait:
                        raise
                if not self.must_wait:
                    return outcome
                sweep(self.wanted)
        finally:
            self.wanted = earlier

    def forget(self) -> None:
        for sweeper in self.sweepers:
            sweeper.forget()


def sweep(wanted: Wanted) -> None:
    """Run the passes that checks have asked for."""
    by_sweeper = defaultdict(list)
    for sweeper, one in wanted:
        by_sweeper[sweeper].append(one)
    for sweeper, passes in by_sweeper.items():
        sweeper.sweep(passes)


def each(function: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
    """The function's value for each item. If one is postponed, the rest still ask for their passes first."""
    values = []
    reason = None
    for item in items:
        try:
            values.append(function(item))
        except Postponed as postponed:
            reason = str(postponed)
    if reason:
        raise Postponed(reason)
    return values
