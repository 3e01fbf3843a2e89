"""When an acceptance must stop: at its time limit, or after a signal."""

from __future__ import annotations

import signal
import time

_LONGEST_GRACE_SECONDS = 15.0
_SECONDS_FOR_THE_ARCHIVE = 5.0


class Clock:
    """The limit includes the time of grace in which stopped jobs write their reports, and the time for the archive."""

    def __init__(self, seconds: float) -> None:
        self._start = time.monotonic()
        self.grace = min(_LONGEST_GRACE_SECONDS, seconds / 5)
        self._deadline = seconds - self.grace - min(_SECONDS_FOR_THE_ARCHIVE, seconds / 10)
        self._signals: list[int] = []

    def catch_signals(self) -> None:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            numbers.append(signal.SIGHUP)
        for number in numbers:
            signal.signal(number, lambda number, frame: self._signals.append(number))

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def stopped_by(self) -> str | None:
        """What has stopped the run, if anything has."""
        if self._signals:
            return signal.Signals(self._signals[0]).name
        return "the time limit" if self.elapsed >= self._deadline else None

    @property
    def got_a_second_signal(self) -> bool:
        return len(self._signals) > 1
