"""Run a check through pytest as often as it has to wait for a sweep, and report it once."""

from __future__ import annotations

from collections.abc import Callable

import pytest
from _pytest.runner import runtestprotocol

from inferdiff.checks.evidence import Evidence
from inferdiff.checks.subject import Subject
from inferdiff.core.deferral import Asking
from inferdiff.models import memory
from inferdiff.models.logs import quiet
from inferdiff.plugin import collection
from inferdiff.runner.waiting import Found, WaitingChecks


class WaitingItems(WaitingChecks[pytest.Item]):
    def run(self, item: pytest.Item, nextitem: pytest.Item | None, sweep: Callable[[], None]) -> None:
        """Run a check. After the last one of its target, run those that wait for a sweep until none is left."""
        target = collection.target_of(item)
        # pytest-xdist takes the reports of a check only during that check.
        is_last = not nextitem or collection.target_of(nextitem) != target or hasattr(item.config, "workerinput")
        with quiet():
            self._run_once(item, None if is_last else nextitem)
            while is_last and self and not (item.session.shouldfail or item.session.shouldstop):
                sweep()
                for waiting in self.take():
                    self._run_once(waiting, None)
                    memory.trim()

    def postpone(self, item: pytest.Item, evidence: Evidence, subject: Subject) -> Evidence:
        """Have a check wait for the next sweep. Returns what Ctrl-C would report of it: only a red finding is kept."""
        progress = self.progress_of(item)
        self.add(item, subject.deferral.wanted)
        subject.deferral.start(0, Asking.AT_ONCE)
        if evidence.is_red:
            progress.last_finding = Found(evidence, subject.commands.tested if subject.commands else None)
        return progress.last_finding.evidence if progress.last_finding else Evidence()

    def standing(self, item: pytest.Item, latest: Evidence, subject: Subject) -> Evidence | None:
        """The evidence of an earlier run of a check, if that found a fault and the latest has not."""
        command = subject.commands.tested if subject.commands else None
        earlier = self.progress_of(item).last_finding
        if not earlier or earlier.command != command or latest.is_red:
            return None
        kinds = {evidence.finding.kind for evidence in (earlier.evidence, latest) if evidence.finding}
        is_accepted_by_now = latest.finding is not None and len(kinds) == 1  # its control may have shown a known cause
        return None if is_accepted_by_now else earlier.evidence

    def _run_once(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        """pytest's own protocol, but that a check which must wait is not reported yet."""
        where = {"nodeid": item.nodeid, "location": item.location}
        item.ihook.pytest_runtest_logstart(**where)
        reports = runtestprotocol(item, log=False, nextitem=nextitem)
        if item not in self:
            self.finish(item)
            for report in reports:
                item.ihook.pytest_runtest_logreport(report=report)
            item.ihook.pytest_runtest_logfinish(**where)
