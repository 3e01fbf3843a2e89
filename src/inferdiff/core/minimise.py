"""The searches that all shrinking is made of: for the lowest count, and for the shortest sequence.

Most take a function ``fails``, which runs a smaller value and says whether the fault still shows. The caller keeps
the best value there too, so that nothing is lost if ``fails`` raises an error when time is up.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Items = TypeVar("Items", list[Any], tuple[Any, ...], str)


def lowest(least: int, current: int, fails: Callable[[int], bool], *, searched_before: bool = False) -> int:
    """The lowest count from ``least`` up to ``current`` that still fails.

    It tries counts in doubling steps from below and then bisects, so that few of the costly large ones run.
    After ``searched_before`` it gives up early, unless one less than ``current`` fails now.
    """
    passing = least - 1
    step = 1
    while (count := least + step - 1) < current:
        if searched_before and step == 4:
            if not fails(current - 1):
                return current
            current -= 1
            searched_before = False
        elif fails(count):
            current = count
        else:
            passing = count
            step *= 2
    while current - passing > 1:
        middle = (current + passing) // 2
        if fails(middle):
            current = middle
        else:
            passing = middle
    return current


def trimmed(items: Items, fails: Callable[[Items], bool], least: int = 1, *, searched_before: bool = False) -> Items:
    """The shortest start of ``items`` that fails, and then the shortest end of that start."""
    length = lowest(least, len(items), lambda count: fails(items[:count]), searched_before=searched_before)
    start = items[:length]
    length = lowest(least, len(start), lambda count: fails(start[-count:]), searched_before=True)
    return start[len(start) - length :]


def thinned(items: Items, fails: Callable[[Items], bool], least: int = 1, *, keep_ends: bool = False) -> Items:
    """``items`` without each run of them that the fault does not need. The runs halve in length, down to one item."""
    margin = 1 if keep_ends else 0
    size = len(items) // 2
    while size:
        start = margin
        while start < len(items) - margin:
            if keep_ends and start + size >= len(items):
                break
            rest = items[:start] + items[start + size :]
            if len(rest) >= least and fails(rest):
                items = rest
            else:
                start += size
        size //= 2
    return items


def thinned_in_batches(text: str, first_failing: Callable[[Sequence[str]], int | None]) -> str:
    """A part of ``text`` that still fails, and from which no single character can go.

    It does what ``thinned`` does for a tokenizer, which tries a hundred texts in the time of one.
    ``first_failing`` gets all cuts of one length at once, and returns the index of the first that fails.
    """
    size = len(text) // 2
    while size:
        shorter = [*dict.fromkeys(text[:start] + text[start + size :] for start in range(0, len(text), size))]
        index = first_failing(shorter)
        if index is None:
            size //= 2
        else:
            text = shorter[index]
            size = min(size, len(text) // 2)
    return text
