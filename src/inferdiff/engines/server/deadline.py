"""The end of a run's time, as it applies to requests."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

from inferdiff.core.errors import NoTime, NotRun, Undecided
from inferdiff.core.time_limit import NO_TIME_LEFT

SHORT_WAIT = 10.0
"""Seconds in which a healthy server accepts a connection, or answers a request that runs no model."""
_STALLED = 5
"""A request has stalled once it takes this many times as long as the slowest reply, and more than ``SHORT_WAIT``."""
_CLOCK_SLACK = 0.05
"""Seconds by which a timeout may come before the deadline that it was computed from."""


@dataclass(frozen=True)
class Deadline:
    at: float = math.inf
    """By ``time.time()``."""
    may_hang_up: bool = True
    """Whether a request that is in flight at the deadline is given up. If not, its reply is awaited."""

    def require_time(self) -> float:
        """The seconds until the deadline. Raises ``NoTime`` if there are none."""
        seconds_left = self.at - time.time()
        if seconds_left <= 0:
            raise NoTime(NO_TIME_LEFT)
        return seconds_left

    def comes_within(self, seconds: float) -> bool:
        return time.time() + seconds >= self.at

    @property
    def has_come(self) -> bool:
        return self.comes_within(_CLOCK_SLACK)


def given_up(waited: float, slowest_reply: float) -> NotRun:
    """What to raise for a request that the deadline ended. A server that hangs must not look like a lack of time."""
    if waited <= max(SHORT_WAIT, _STALLED * slowest_reply):
        return NoTime(NO_TIME_LEFT)
    return Undecided(
        f"the server had not answered a request for {waited:.0f} s when --minutes ended, "
        f"and its slowest reply took {slowest_reply:.1f} s"
    )
