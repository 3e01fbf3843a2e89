"""The metadata that decide a model's results, under one name in every format."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

LAYERS, HIDDEN, VOCABULARY = "layers", "hidden size", "vocabulary size"
HEADS, KV_HEADS = "attention heads", "key-value heads"
ROPE_BASE, ROPE_SCALING, EPSILON = "RoPE base", "RoPE scaling", "norm epsilon"
CONTEXT, WINDOW = "context length", "sliding window"
BOS, EOS, END_TOKENS = "BOS id", "EOS id", "set of end tokens"
ROPE_FACTORS, ROPE_LONG_FACTORS = "RoPE scaling factor", "RoPE scaling factor for long contexts"
ROPE_CONTEXT, ROPE_ATTENTION = "context length before RoPE scaling", "RoPE attention factor"
YARN_FAST, YARN_SLOW, YARN_ATTENTION = "YaRN beta_fast", "YaRN beta_slow", "attention factor beyond YaRN's own"
KIND = "kind"

IDENTITY = (KIND, LAYERS, HIDDEN)
"""Files that differ in these hold different models."""
IN_THE_LOGITS = (
    *(HEADS, KV_HEADS, ROPE_BASE, ROPE_SCALING, EPSILON, WINDOW),
    *(ROPE_FACTORS, ROPE_LONG_FACTORS, ROPE_CONTEXT, ROPE_ATTENTION, YARN_FAST, YARN_SLOW, YARN_ATTENTION),
)


@dataclass(frozen=True)
class Fact:
    value: Any
    """A tuple has an entry for each RoPE frequency, and a frozenset holds the tokens that end the output."""
    field: str
    """Where the file says so."""
    stated: bool = True
    """If not, the value is the engine's default."""
    also: Collection[Any] = ()
    """Other values that the same model's files name, as for end tokens."""
    tolerance: float = 2.0**-22
    """Relative. Files hold their numbers in float32."""

    def __str__(self) -> str:
        if isinstance(self.value, frozenset):
            return f"{{{', '.join(map(str, sorted(self.value)))}}}" if self.value else "empty"
        shown = "none" if self.value is None else f"{self.value:.7g}" if isinstance(self.value, float) else self.value
        return f"{shown}" if self.stated else f"not set, which means {shown}"

    def allows(self, other: Fact) -> bool:
        close = functools.partial(math.isclose, rel_tol=max(self.tolerance, other.tolerance))
        if isinstance(self.value, float) and isinstance(other.value, float):
            return close(self.value, other.value)
        if isinstance(self.value, tuple):
            return len(self.value) == len(other.value) and all(map(close, self.value, other.value))
        if isinstance(self.value, frozenset):
            return bool(self.value <= other.value)
        return bool(other.value == self.value or other.value in self.also)


Facts = dict[str, Fact]
"""A format leaves out what it cannot say."""
Mismatches = dict[str, tuple[Fact, Fact]]
"""The original's fact and the converted one, where they differ."""


def differences(original: Facts, converted: Facts) -> list[str]:
    return [name for name, fact in original.items() if name in converted and not fact.allows(converted[name])]


def row(name: str, original: Fact, converted: Fact) -> dict[str, Any]:
    """One comparison as a result stores it: both sides in words, and as values."""
    said = _of_tables(original.value, converted.value) if isinstance(original.value, tuple) else (original, converted)
    return {
        "name": name,
        "original": str(said[0]),
        "converted": str(said[1]),
        "field": converted.field,
        "same": original.allows(converted),
        "original_value": _stored(original.value),
        "converted_value": _stored(converted.value),
    }


def _of_tables(original: tuple[float, ...], converted: tuple[float, ...]) -> list[str]:
    """Each at the frequency where they differ most."""
    if len(original) != len(converted) or not original:
        return [f"a table of {len(each)} frequencies" for each in (original, converted)]
    gaps = [
        abs(ours - theirs) if math.isfinite(theirs) else math.inf
        for ours, theirs in zip(original, converted, strict=True)
    ]
    at = max(reversed(range(len(gaps))), key=gaps.__getitem__)
    return [f"{each[at]:.5g} at frequency {at + 1} of {len(each)}" for each in (original, converted)]


def _stored(value: Any) -> Any:
    """JSON has no sets, no NaN and no infinity."""
    if isinstance(value, frozenset | tuple):
        return sorted(value) if isinstance(value, frozenset) else list(map(_stored, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def kind(encoder_decoder: bool, field: str) -> Fact:
    return Fact("encoder-decoder" if encoder_decoder else "one stack", field)


def scaling(kind: str | None, factor: float | None) -> str | None:
    """One spelling of RoPE scaling. Kinds that are stored as a table share one name, and ``rope`` has their values."""
    if kind in (None, "none", "default") or (kind == "linear" and factor in (None, 0, 1)):
        return None
    return f"{kind} x{factor:g}" if kind in ("linear", "yarn", "dynamic") and factor else "by frequency"
