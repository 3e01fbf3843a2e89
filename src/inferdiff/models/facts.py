"""The metadata that decide a model's results, under one name in every format."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

LAYERS, HIDDEN, VOCABULARY = "layers", "hidden size", "vocabulary size"
HEADS, KV_HEADS = "attention heads", "key-value heads"
ROPE_BASE, ROPE_SCALING, EPSILON = "RoPE base", "RoPE scaling", "norm epsilon"
CONTEXT, WINDOW = "context length", "sliding window"
BOS, EOS = "BOS id", "EOS id"
KIND = "kind"

IDENTITY = (KIND, LAYERS, HIDDEN)
"""Files that differ in these hold different models."""
IN_THE_LOGITS = (HEADS, KV_HEADS, ROPE_BASE, ROPE_SCALING, EPSILON, WINDOW)


@dataclass(frozen=True)
class Fact:
    value: Any
    field: str
    """Where the file says so."""
    stated: bool = True
    """If not, the value is the engine's default."""
    also: tuple[Any, ...] = ()
    """Other values that the same model's files name, as for end tokens."""

    def __str__(self) -> str:
        shown = "none" if self.value is None else f"{self.value:.7g}" if isinstance(self.value, float) else self.value
        return f"{shown}" if self.stated else f"not set, which means {shown}"

    def allows(self, other: Fact) -> bool:
        if isinstance(self.value, float) and isinstance(other.value, float):
            return math.isclose(self.value, other.value, rel_tol=2.0**-22)  # files hold them in float32
        return other.value in (self.value, *self.also)


Facts = dict[str, Fact]
"""A format leaves out what it cannot say."""


def differences(original: Facts, converted: Facts) -> list[str]:
    return [name for name, fact in original.items() if name in converted and not fact.allows(converted[name])]


def kind(encoder_decoder: bool, field: str) -> Fact:
    return Fact("encoder-decoder" if encoder_decoder else "one stack", field)


def scaling(kind: str | None, factor: float | None) -> str | None:
    """One spelling of RoPE scaling. Kinds that files store as a table of frequencies go by their name alone."""
    if kind in (None, "none", "default") or (kind == "linear" and factor in (None, 0, 1)):
        return None
    return f"{kind} x{factor:g}" if kind in ("linear", "yarn", "dynamic") and factor else "by frequency"
