"""Watch the process that checks one architecture, and account for every check whatever becomes of it."""

from __future__ import annotations

import math
import sys
import time
from dataclasses import replace
from typing import Any

from inferdiff.cli.sweep import child
from inferdiff.core.errors import HANG
from inferdiff.core.options import Options
from inferdiff.core.processes.channel import Channel, wait_for_any
from inferdiff.core.processes.child import Child
from inferdiff.core.results import INTERNAL_ERROR, Result
from inferdiff.core.scratch import Scratch
from inferdiff.plugin.check_process import CheckFinished, CheckProcess, CheckStarted, Planned, SessionEnded, Setup

_START_SECONDS = 180.0
"""For importing, and for building the model."""


class Job:
    """The checks of one architecture.

    If their process dies or hangs in a check, the checks from that one on run with the engine in a worker. Only that
    tells whether it was the engine, and not the reference or inferdiff. A hang in a worker ends the job.
    """

    def __init__(self, options: Options, variables: dict[str, str]) -> None:
        self._options = options
        self._variables = variables
        self.finished = False
        self.refusal: str | None = None
        self.planned: list[dict[str, Any]] = []
        self._reported: set[str] = set()
        self.deadline = math.inf
        """When its process counts as hung, by ``time.monotonic()``."""
        self._start(options)

    @property
    def channel(self) -> Channel:
        return self._process.channel

    def step(self) -> list[Result]:
        """Take the next event, or act on the deadline. Returns the results that follow from it."""
        now = time.monotonic()
        if not wait_for_any([self.channel], deadline=now):
            return self._after_death("gave no answer in time") if now >= self.deadline else []
        match self._process.next_event():
            case Planned(checks):
                self.planned = self.planned or checks
                self._process.request(checks)
                self._process.request_end()
            case CheckStarted():
                self._is_checking = True
                self.deadline = time.monotonic() + self._seconds_for_a_check()
            case CheckFinished(result):
                self._reported.add(result.check)
                if self._hung_in_a_worker(result):
                    return [result, *self.abandon(f"this architecture hung in {result.check}")]
                return [result]
            case SessionEnded(None):
                return self.abandon("its process stopped early", INTERNAL_ERROR)
            case SessionEnded(error):
                self.refusal = error
                return self.abandon(str(error))
            case death:
                return self._after_death(str(death))
        return []

    def abandon(self, reason: str, kind: str | None = None) -> list[Result]:
        """End the process. Returns the checks that it did not get to."""
        self.close()
        self.finished = True
        return [Result(**check, verdict="not-run", reason=reason, kind=kind) for check in self._unreported()]

    def close(self) -> None:
        self._process.kill()
        self._scratch.remove()

    def _start(self, options: Options) -> None:
        self._scratch = Scratch()
        self._process = CheckProcess(Setup(options), self._fork)
        self._is_checking = False
        self._has_worker = options.python is not None
        self.deadline = time.monotonic() + _START_SECONDS

    def _fork(self, channel: Channel) -> Child:
        return Child.fork(child.main, channel, str(self._scratch.path), self._variables)

    def _seconds_for_a_check(self) -> float:
        if self._has_worker:  # its own time limit must come first, since it knows who hung
            return 2 * self._options.timeout + _START_SECONDS
        return self._options.timeout

    def _hung_in_a_worker(self, result: Result) -> bool:
        """A hang of the reference is no finding, and shows only in the time that the check took."""
        gave_up = result.verdict == "not-run" and result.kind is None and result.seconds >= self._options.timeout
        return result.kind == HANG or (self._has_worker and gave_up)

    def _unreported(self) -> list[dict[str, Any]]:
        return [check for check in self.planned if check["check"] not in self._reported]

    def _after_death(self, how: str) -> list[Result]:
        """Run the remaining checks again with a worker, or give them up if that cannot tell more."""
        names = [check["check"] for check in self._unreported()]
        if not self._is_checking or not names:
            return self.abandon(f"the process {how} before any check ran")
        if self._has_worker:
            return self.abandon(f"the process of this architecture {how} in {names[0]}, outside the engine")
        self.close()
        self._start(replace(self._options, checks=[f"/{name}" for name in names], python=sys.executable, diagnose=0))
        return []
