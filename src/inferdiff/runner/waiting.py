"""The checks that wait for the next sweep of a streamed reference, and what each has gathered so far."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from inferdiff.checks.evidence import Evidence
from inferdiff.core import deferral
from inferdiff.core.deferral import Asking, Wanted
from inferdiff.core.launch import Launch
from inferdiff.core.tape import Tape
from inferdiff.core.traffic import Traffic

Check = TypeVar("Check", bound=Hashable)

_MOST_ROUNDS = 12
"""After so many, a check gets each pass at once. An engine that never repeats its tokens would wait for ever."""


@dataclass(frozen=True)
class Found:
    """A red finding whose diagnosis waits for a sweep. It stands even if a later run of its check finds nothing."""

    evidence: Evidence
    command: Launch | None
    """The command under test at that time. Once a flag has been mended, the finding may rightly be gone."""


@dataclass
class CheckProgress:
    """What one check carries from one of its runs to the next."""

    round: int = 0
    tape: Tape | None = None
    kept: dict[Hashable, Any] = field(default_factory=dict)
    sent: Traffic | None = None
    seconds: float = 0.0
    is_needed: bool = False
    """Whether the run cannot do without its verdict, however short the time."""
    last_finding: Found | None = None

    @property
    def asking(self) -> Asking:
        return Asking.LATER if self.round < _MOST_ROUNDS else Asking.AT_ONCE

    def add_sent(self, sent: Traffic | None) -> Traffic | None:
        """Count more requests, and return all so far."""
        if sent is not None:
            self.sent = sent + (self.sent or Traffic())
        return self.sent


class WaitingChecks(Generic[Check]):
    def __init__(self) -> None:
        self._progress: dict[Check, CheckProgress] = {}
        self._wanted: dict[Check, Wanted] = {}

    def __bool__(self) -> bool:
        return bool(self._wanted)

    def __contains__(self, check: Check) -> bool:
        return check in self._wanted

    def progress_of(self, check: Check) -> CheckProgress:
        return self._progress.setdefault(check, CheckProgress())

    def add(self, check: Check, wanted: Wanted) -> None:
        self._wanted[check] = wanted
        self._progress[check].round += 1

    def finish(self, check: Check) -> None:
        self._progress.pop(check, None)

    def sweep(self) -> None:
        """Run the passes that the checks wait for."""
        deferral.sweep([one for wanted in self._wanted.values() for one in wanted])

    def take(self) -> list[Check]:
        """The checks that are to run again, in order."""
        waiting = self._wanted
        self._wanted = {}
        return [*waiting]
