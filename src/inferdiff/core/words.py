"""Numbers and lists within a sentence."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

SIZE_UNITS = {"K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
LABELS = {
    "kl": "mean KL",
    "kl99": "p99 KL",
    "flips": "top-1 flips",
    "perplexity": "perplexity ratio",
    "exact": "drop in exact match",
}
"""The label of each figure of a loss."""
_STYLES = {"kl": ".3g", "kl99": ".3g", "flips": "z.1%", "perplexity": ".3f", "exact": "z.1%"}
"""With ``z``, a share that rounds to zero has no minus sign."""


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size_in_words(size: float, *, round_up: bool = False) -> str:
    """So many bytes to three digits, in the units that ``--memory`` takes."""
    unit, scale = next(((unit, scale) for unit, scale in reversed(SIZE_UNITS.items()) if size >= scale), ("K", 1e3))
    value = size / scale
    step = 10.0 ** (math.floor(math.log10(max(value, 1))) - 2)
    return f"{(math.ceil if round_up else round)(value / step) * step:,g} {unit}B"


def duration_in_words(seconds: float) -> str:
    if seconds > 5400:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.0f} min" if seconds > 90 else f"{max(5, 5 * round(seconds / 5))} s"


def some(names: Sequence[str], most: int = 3) -> str:
    """The first names of a list that may be long."""
    if len(names) <= most + 1:
        return ", ".join(names)
    return f"{', '.join(names[:most])} and {len(names) - most:,} more"


def figure(name: str, stored: Mapping[str, Any]) -> str:
    """A stored figure of a loss in words: the estimate, its 95% interval, and whether the evidence is enough."""
    style = _STYLES[name]
    value, low, high = (None if stored[key] is None else format(stored[key], style) for key in ("value", "low", "high"))
    remarks = []
    if low is not None:
        remarks.append(f"{low} to {high}")
    if low is None or "windows_needed" in stored:
        remark = "not enough evidence"
        if low is not None and stored.get("budget") is None:
            remark += " of any loss"
        if needed := stored.get("windows_needed"):
            remark += f": it takes about {needed:,} windows"
        remarks.append(remark)
    return f"{value} ({'; '.join(remarks)})"


def quoted(text: str) -> str:
    """What a user wrote, in quotes and cut short if it is long, for a message that refuses it."""
    return repr(text if len(text) <= 200 else f"{text[:60]}...")


def printable(text: str) -> str:
    """Keep a model's output, or a file's name, from acting on the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
