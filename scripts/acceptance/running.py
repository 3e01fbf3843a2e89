"""Run jobs side by side, as many as the cores allow, until the clock stops them."""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from acceptance.clock import Clock
from acceptance.parts import Job
from inferdiff.core.processes.child import Child, Exit


@dataclass
class JobRun:
    """How a job went. The times are seconds since the start of the acceptance."""

    job: Job
    started: float | None = None
    ended: float | None = None
    exit: Exit | None = None
    stopped: bool = False
    """Whether the clock ended it."""
    last_line: str = ""


class Scheduler:
    def __init__(
        self, clock: Clock, cores: int, folder: Path, variables: Mapping[str, str], on_change: Callable[[JobRun], None]
    ) -> None:
        """Jobs start in ``folder``. ``on_change`` hears of each start and each end."""
        self._clock = clock
        self._cores = cores
        self._folder = folder
        self._variables = variables
        self._on_change = on_change
        self._running: dict[Child, JobRun] = {}

    def run(self, jobs: Sequence[Job]) -> list[JobRun]:
        """Start each job in its turn, as soon as a core is free."""
        runs = [JobRun(job) for job in jobs]
        waiting = deque(runs)
        try:
            while (waiting or self._running) and not self._clock.stopped_by:
                while waiting and sum(run.job.cores for run in self._running.values()) < self._cores:
                    self._start(waiting.popleft())
                self._collect_ended()
            self._interrupt_all()
        finally:
            for child in list(self._running):
                self._finish(child)
        return runs

    def _start(self, run: JobRun) -> None:
        job = run.job
        job.folder.mkdir(parents=True, exist_ok=True)
        child = Child.start(
            [sys.executable, "-u", *job.arguments],
            environment={"OMP_NUM_THREADS": str(job.threads), **self._variables},
            folder=self._folder,
            log=job.log,
            grace=self._clock.grace,
        )
        self._running[child] = run
        run.started = self._clock.elapsed
        self._on_change(run)

    def _collect_ended(self) -> None:
        time.sleep(0.1)
        for child in list(self._running):
            if child.wait(0):
                self._finish(child)

    def _interrupt_all(self) -> None:
        """They share one time of grace, in which they write their reports."""
        for child, run in self._running.items():
            run.stopped = child.wait(0) is None
            child.interrupt()
        deadline = self._clock.elapsed + self._clock.grace
        while self._running and self._clock.elapsed < deadline and not self._clock.got_a_second_signal:
            self._collect_ended()

    def _finish(self, child: Child) -> None:
        run = self._running.pop(child)
        run.exit = child.kill()
        run.ended = self._clock.elapsed
        run.last_line = child.last_line().removeprefix("inferdiff: ").strip("=! ")[:300]
        self._on_change(run)
