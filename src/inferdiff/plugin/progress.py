"""What a terminal shows while a run goes on."""

from __future__ import annotations

import contextlib
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator

from rich import progress
from rich.console import Console

from inferdiff.core.results import Result
from inferdiff.report.causes import by_cause
from inferdiff.report.terminal import format_glimpse, printable

_LOG_SECONDS = 15.0


class Shown:
    """A bar on a terminal, and in a log a line now and then. Each finding is shown as it comes."""

    def __init__(self, bar: progress.Progress) -> None:
        self._bar, self._task = bar, bar.add_task("Fetching the model.", total=None)
        self._verdicts: Counter[str] = Counter()
        self._findings: dict[str, list[Result]] = defaultdict(list)
        self._logged = -_LOG_SECONDS

    def starts(self, what: str, done: int, total: int, seconds_left: float | None) -> None:
        failed = self._verdicts["diverged"] + self._verdicts["crashed"]
        said = f"{self._verdicts['pass']:,} passed, {failed:,} failed, {total - done:,} to go"
        said += f", about {_duration(seconds_left)} left" if seconds_left is not None else ""
        said = printable(f"{said}. Now: {what}")
        self._bar.update(self._task, completed=done, total=total, description=said)
        if self._bar.disable and time.monotonic() - self._logged >= _LOG_SECONDS:
            self._logged = time.monotonic()
            print(said, file=sys.stderr, flush=True)

    def ends(self, result: Result) -> None:
        self._verdicts[result.verdict] += 1
        if not result.is_finding or result.accepted:
            return
        (found := self._findings[result.model]).append(result)
        if len(by_cause(found)) > len(by_cause(found[:-1])):
            print(format_glimpse(result), file=sys.stderr, flush=True)


@contextlib.contextmanager
def shown() -> Iterator[Shown]:
    console = Console(stderr=True)
    columns = progress.BarColumn(bar_width=12), progress.TextColumn("{task.description}", markup=False)
    with progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        yield Shown(bar)


def _duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds > 90 else f"{max(5, 5 * round(seconds / 5))} s"
