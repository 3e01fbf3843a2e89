"""A check's inputs: the fixed, the drawn, the stored and the smaller ones. ``runner.loop`` decides which run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from inferdiff.core import minimise
from inferdiff.core.budget import Budget, OutOfTime
from inferdiff.core.errors import Finding

Case = dict[str, Any]
"""Plain JSON data, so that a finding can store it."""
Attempt = Callable[[Case], Finding | None]
"""Runs a smaller case, and gives its finding if it shows the same fault. Raises ``OutOfTime`` once the budget ends."""


class CaseSpace:
    is_survey = False
    """Whether the check reports figures over all of its cases. No divergence then ends it, and a refusal does."""

    def fixed(self) -> Iterable[Case]:
        """The cases that the check exists for."""
        return [{}]

    def drawn(self) -> Iterable[Case]:
        return ()

    def takes(self, case: Case) -> bool:
        """Whether a stored input has the form of these cases."""
        return False

    def fits(self, case: Case) -> bool:
        """Whether one that has their form, from an earlier run, also suits today's model and engine."""
        return True

    def run(self, case: Case) -> Iterable[Finding] | None:
        """Raises a finding, or ``NotRun``. A case that can go on after a finding yields it instead."""
        raise NotImplementedError

    def conclude(self) -> None:
        """After the last case, unless a finding is red already: say what agreed, or raise what all cases show."""

    def shrink(self, finding: Finding, attempt: Attempt, budget: Budget) -> Finding | None:
        """The finding of the smallest case. With ``None``, the failing call of the engine is shrunk instead."""
        return None


@dataclass
class OneCase(CaseSpace):
    """A check that runs as a whole. Its case holds only the options of a run, so today's replace the earlier ones."""

    check: Callable[[Case], Iterable[Finding] | None]
    case: Case = field(default_factory=dict)

    def fixed(self) -> Iterable[Case]:
        return [self.case]

    def takes(self, case: Case) -> bool:
        return case.keys() == self.case.keys()

    def fits(self, case: Case) -> bool:
        return False

    def run(self, case: Case) -> Iterable[Finding] | None:
        return self.check(case)


def shortened(finding: Finding, attempt: Attempt, key: str, *, of_one: bool = False) -> Finding:
    """The finding of the shortest list under ``key`` in a finding's input that still shows its fault.

    With ``of_one``, the list has one entry, and that entry is shortened.
    """

    def fails(fewer: Any) -> bool:
        nonlocal finding
        smaller = attempt({key: [fewer] if of_one else fewer})
        finding = smaller or finding
        return smaller is not None

    if finding.input:
        with contextlib.suppress(OutOfTime):
            minimise.thinned(finding.input[key][0] if of_one else finding.input[key], fails)
    return finding
