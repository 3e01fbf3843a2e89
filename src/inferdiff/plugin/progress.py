"""What a terminal shows while a run goes on."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rich import progress
from rich.console import Console

from inferdiff.core.results import Result
from inferdiff.core.words import duration_in_words, printable
from inferdiff.report.causes import by_cause
from inferdiff.report.terminal import format_glimpse

_TICK_SECONDS = 1.0
_LOG_SECONDS = 15.0


@dataclass(frozen=True)
class _Step:
    what: str
    done: int
    total: int
    seconds_left: Callable[[], float | None]


class Shown:
    """A bar on a terminal, and in a log a line now and then. Each finding is shown as it comes."""

    def __init__(self, bar: progress.Progress) -> None:
        self._bar = bar
        self._task = bar.add_task("Fetching the model.", total=None)
        self._verdicts: Counter[str] = Counter()
        self._findings: dict[str, list[Result]] = defaultdict(list)
        self._step: _Step | None = None
        self._logged = -_LOG_SECONDS

    def starts(self, what: str, done: int, total: int, seconds_left: Callable[[], float | None]) -> None:
        self._step = _Step(what, done, total, seconds_left)
        self.refresh()

    def refresh(self) -> None:
        """Redraw the bar. A thread calls this too, so that the estimate moves on during a slow check."""
        if (step := self._step) is None:
            return
        failed = self._verdicts["diverged"] + self._verdicts["crashed"]
        line = f"{self._verdicts['pass']:,} passed, {failed:,} failed, {step.total - step.done:,} to go"
        line = printable(f"{line}{_estimate(step.seconds_left())}. Now: {step.what}")
        self._bar.update(self._task, completed=step.done, total=step.total, description=line)
        if self._bar.disable and time.monotonic() - self._logged >= _LOG_SECONDS:
            self._logged = time.monotonic()
            print(line, file=sys.stderr, flush=True)

    def ends(self, result: Result) -> None:
        self._verdicts[result.verdict] += 1
        if not result.is_finding or result.accepted:
            return
        findings = self._findings[result.model]
        causes_before = len(by_cause(findings))
        findings.append(result)
        if len(by_cause(findings)) > causes_before:
            print(format_glimpse(result), file=sys.stderr, flush=True)


@contextlib.contextmanager
def shown() -> Iterator[Shown]:
    console = Console(stderr=True)
    columns = progress.BarColumn(bar_width=12), progress.TextColumn("{task.description}", markup=False)
    with progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        display = Shown(bar)
        ended = threading.Event()

        def tick() -> None:
            while not ended.wait(_TICK_SECONDS):
                display.refresh()

        threading.Thread(target=tick, daemon=True).start()
        try:
            yield display
        finally:
            ended.set()


def _estimate(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 0:
        return f", {duration_in_words(-seconds)} past --minutes"
    return f", about {duration_in_words(seconds)} left"
