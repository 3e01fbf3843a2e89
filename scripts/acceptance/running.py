"""Run jobs side by side until a deadline or a signal, and leave no process behind."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from acceptance.parts import Job

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LONGEST_GRACE = 15.0
_FOR_THE_ARCHIVE = 5.0


@dataclass
class Ending:
    """How a job went. The times are seconds since the start of the acceptance."""

    job: Job
    started: float | None = None
    ended: float | None = None
    code: int | None = None
    stopped: bool = False


class Clock:
    """Says when to stop. The limit includes the time that stopped jobs get for their reports, and the archive."""

    def __init__(self, seconds: float) -> None:
        self._start = time.monotonic()
        self.grace = min(_LONGEST_GRACE, seconds / 5)
        self._deadline = seconds - self.grace - min(_FOR_THE_ARCHIVE, seconds / 10)
        self._signals: list[int] = []

    def listen(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda number, frame: self._signals.append(number))

    @property
    def now(self) -> float:
        return time.monotonic() - self._start

    @property
    def stop(self) -> str | None:
        """What has stopped the run, if anything has."""
        if self._signals:
            return signal.Signals(self._signals[0]).name
        return "the time limit" if self.now >= self._deadline else None

    @property
    def hurried(self) -> bool:
        return len(self._signals) > 1


class Runner:
    def __init__(
        self, clock: Clock, cores: int, folder: Path, variables: Mapping[str, str], tell: Callable[[Ending], None]
    ) -> None:
        """Jobs start in ``folder``. ``tell`` hears of each start and each end."""
        self._clock, self._cores, self._folder, self._variables, self._tell = clock, cores, folder, variables, tell
        self._running: dict[subprocess.Popen[bytes], Ending] = {}
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so a worker whose job has died is still among our descendants

    def run(self, jobs: Sequence[Job]) -> list[Ending]:
        """Each starts, in its turn, as soon as a core is free."""
        endings = list(map(Ending, jobs))
        waiting = deque(endings)
        try:
            while (waiting or self._running) and not self._clock.stop:
                while waiting and sum(each.job.cores for each in self._running.values()) < self._cores:
                    self._start(waiting.popleft())
                self._wait()
            self._ask_to_stop()
        finally:
            for process in self._running:
                process.kill()
            while self._running:
                self._wait()
            _end_descendants()
        return endings

    def _start(self, ending: Ending) -> None:
        job = ending.job
        job.folder.mkdir(parents=True, exist_ok=True)
        with job.log.open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-u", *job.arguments],
                cwd=self._folder,
                env={"OMP_NUM_THREADS": str(job.threads), **self._variables},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C is for us, so that a job gets one signal and can write its report
                preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
            )
        ending.started, self._running[process] = self._clock.now, ending
        self._tell(ending)

    def _wait(self) -> None:
        time.sleep(0.1)
        for process in [each for each in self._running if each.poll() is not None]:
            ending = self._running.pop(process)
            ending.ended, ending.code = self._clock.now, process.returncode
            self._tell(ending)

    def _ask_to_stop(self) -> None:
        for process, ending in self._running.items():
            ending.stopped = process.poll() is None
            process.send_signal(signal.SIGINT)
        until = self._clock.now + self._clock.grace
        while self._running and self._clock.now < until and not self._clock.hurried:
            self._wait()


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _end_descendants() -> None:
    import psutil

    for _ in range(5):  # one of them may just have started another
        if not (left := psutil.Process(os.getpid()).children(recursive=True)):
            return
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(left, timeout=1)
