"""What a check costs and when it runs. ``--minutes`` plans with this, and so does the estimate of the time left."""

from __future__ import annotations

from dataclasses import dataclass

USUAL_RANK = 500
"""The rank of a check that declares none. Those that tell most for their time come before it, and slow ones after."""
FIRST = -1
LAST = 1000


@dataclass(frozen=True)
class Cost:
    units: float = 2
    """Its time, or that of each case if it has ``cases``. A unit is about one short generation and its judging."""
    rank: int = USUAL_RANK
    """Lower ranks run first."""
    cases: int | None = None
    """For a check that can stop after any case: how many it runs if there is time."""
    group: str | None = None
    """Of the checks in one group only one is expected to run, so the estimate counts the group once."""

    def total(self, cases_run: int = 0) -> float:
        """The units of the whole check. ``cases_run`` is how many cases it has really run, once it has ended."""
        if self.cases is None:
            return self.units
        return self.units * (cases_run or self.cases)
