"""Find where a sequence changes, when some of its members cannot be tested."""

from __future__ import annotations

import itertools
from collections.abc import Callable


def boundary(count: int, has_changed: Callable[[int], bool | None]) -> tuple[int, int]:
    """The last index before the change and the first after it. All between them answered ``None``: cannot tell.

    The first index is known to lie before the change and the last after it, so neither is asked. None is asked twice.
    """
    marks = [0, count - 1]  # the two bounds, and what could not be tested between them
    while True:
        # Untestable releases come in runs, so the widest untried stretch is a better bet than a neighbour.
        low, high = max(itertools.pairwise(marks), key=lambda pair: pair[1] - pair[0])
        if high - low == 1:
            return marks[0], marks[-1]
        middle = (low + high) // 2
        marks = sorted([*marks, middle])
        if (changed := has_changed(middle)) is not None:
            marks = [mark for mark in marks if (mark <= middle if changed else mark >= middle)]
