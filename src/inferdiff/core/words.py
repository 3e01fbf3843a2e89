"""Numbers and lists within a sentence."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

LABELS = {
    "kl": "mean KL",
    "kl99": "p99 KL",
    "flips": "top-1 flips",
    "perplexity": "perplexity ratio",
    "exact": "drop in exact match",
}
"""The figures of a loss."""
_STYLES = {"kl": ".3g", "kl99": ".3g", "flips": ".1%", "perplexity": ".3f", "exact": ".1%"}


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Sequence[str], most: int = 3) -> str:
    """The first names of a list that may be long."""
    if len(names) <= most + 1:
        return ", ".join(names)
    return f"{', '.join(names[:most])} and {len(names) - most:,} more"


def figure(name: str, stored: Mapping[str, Any]) -> str:
    """An estimate and its 95% interval."""
    value, low, high = (
        None if stored[end] is None else format(stored[end], _STYLES[name]) for end in ("value", "low", "high")
    )
    parts = [f"{low} to {high}"] * (low is not None)
    if low is None or "windows_needed" in stored:
        needed = stored.get("windows_needed")
        question = " of any loss" if low is not None and stored.get("budget") is None else ""
        parts.append(f"not enough evidence{question}" + (f": it takes about {needed:,} windows" if needed else ""))
    return f"{value} ({'; '.join(parts)})"


def quoted(text: str) -> str:
    """What a user wrote, for a message that refuses it."""
    return repr(text if len(text) <= 200 else f"{text[:60]}...")
