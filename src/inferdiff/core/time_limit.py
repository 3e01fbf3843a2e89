"""What ``--minutes`` means within one check."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

NO_TIME_LEFT = "--minutes left no time"


@dataclass(frozen=True)
class TimeLimit:
    """The moments at which a check must wind down, by ``time.time()``. The default is no limit."""

    deadline: float = math.inf
    """No check and no case starts after this."""
    cutoff: float = math.inf
    """A little later, the case that is under way is given up."""
    last_moment: float = math.inf
    """Later still, the search for a finding's cause ends too."""
    is_short: Callable[[], bool] = lambda: False
    """Whether the checks that wait need all the time that is left."""
    stop_engine_at: Callable[[float], None] = lambda cutoff: None

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.time()

    @property
    def seconds_for_a_cause(self) -> float:
        return self.last_moment - time.time()

    def is_up(self) -> bool:
        return self.seconds_left <= 0

    def enforce(self) -> None:
        """Have the engine's calls raise ``NoTime`` from the cutoff on.

        A check whose verdict the run cannot do without calls this only once it has enough evidence for one.
        """
        self.stop_engine_at(self.cutoff)
