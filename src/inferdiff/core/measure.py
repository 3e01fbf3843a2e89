"""The size of one error."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Measure:
    """One error, as a multiple of its floor."""

    kind: str
    multiple: float
    limit: float
    floor: float
    what: str
    """A sentence on the two sides, to which the multiple can be added."""
    position: int | None = None
    unseen: float | None = None
    """The largest error that a single position could have had within the limit, if this measure bounds that."""

    @property
    def exceeded(self) -> bool:
        return not self.multiple <= self.limit  # NaN exceeds every limit

    @property
    def by_position(self) -> bool:
        return self.kind.endswith(("/median", "/worst"))

    @property
    def tag(self) -> str | None:
        return None if math.isfinite(self.multiple) else "not-finite"

    def __str__(self) -> str:
        if not math.isfinite(self.multiple):
            return f"{self.what} The engine's scores are not finite."
        two_digits = float(f"{self.multiple:.2g}")
        decimals = 0 if self.multiple >= 10 else 1
        shown = f"{two_digits:,.{decimals}f}"
        return f"{self.what} That is {shown} times the noise floor; rounding explains up to {self.limit:g}."
