"""The time that one finding's diagnosis may take."""

from __future__ import annotations

import math
import time

from inferdiff.core.options import Options

SMALL = 10_000_000
"""A count of parameters. Below it, a pass costs little more than Python's overhead, and a second copy nothing."""

_SECONDS = {"sweep": (1.0, 1.0), "quick": (10.0, 20.0), "nightly": (30.0, 180.0)}
"""By profile, the seconds for a small model and for a larger one."""
_SHARE = 0.1
"""The share of ``--minutes`` that one finding may take."""


def budget_for(options: Options, parameters: int, seconds_left: float = math.inf) -> Budget:
    """The budget of one diagnosis. ``seconds_left`` are those of ``--minutes``, and do not limit ``--diagnose``."""
    if options.diagnose is not None:
        return Budget(options.diagnose)
    for_small, for_large = _SECONDS[options.profile]
    by_profile = for_large if parameters >= SMALL else for_small
    by_minutes = 60 * _SHARE * (options.minutes or math.inf)
    usual = min(by_profile, by_minutes)
    return Budget(min(usual, max(0.0, round(seconds_left, 1))))


class OutOfTime(Exception):
    """No further experiment may start."""


class Budget:
    """A deadline for experiments. None is cut short, so the last one may end after the deadline."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.ran_out = False
        self._deadline = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return self._deadline - time.monotonic()

    def allows(self, keeping: float = 0.0) -> bool:
        """Whether another experiment may start. ``keeping`` is the share of the whole that later steps need."""
        allowed = self.left > (keeping * self.seconds if keeping else 0.0)  # the seconds may be infinite
        self.ran_out |= not allowed
        return allowed

    def check(self, keeping: float = 0.0) -> None:
        if not self.allows(keeping):
            raise OutOfTime

    def note(self) -> str | None:
        if self.ran_out and self.seconds:
            return f"The diagnosis left out experiments to keep to {self.seconds:g} s: see --diagnose."
        return None

    def end(self) -> None:
        self._deadline = time.monotonic()
