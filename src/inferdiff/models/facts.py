"""The metadata that decide a model's results, under one name in every format."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

KIND = "kind"
LAYERS = "layers"
HIDDEN = "hidden size"
VOCABULARY = "vocabulary size"
HEADS = "attention heads"
KV_HEADS = "key-value heads"
EPSILON = "norm epsilon"
CONTEXT = "context length"
WINDOW = "sliding window"
BOS = "BOS id"
EOS = "EOS id"
END_TOKENS = "set of end tokens"
ROPE_BASE = "RoPE base"
ROPE_SCALING = "RoPE scaling"
ROPE_FACTORS = "RoPE scaling factor"
ROPE_LONG_FACTORS = "RoPE scaling factor for long contexts"
ROPE_CONTEXT = "context length before RoPE scaling"
ROPE_ATTENTION = "RoPE attention factor"
YARN_FAST = "YaRN beta_fast"
YARN_SLOW = "YaRN beta_slow"
YARN_ATTENTION = "attention factor beyond YaRN's own"

IDENTITY = (KIND, LAYERS, HIDDEN)
"""Files that differ in these hold different models."""
IN_THE_LOGITS = (
    *(HEADS, KV_HEADS, ROPE_BASE, ROPE_SCALING, EPSILON, WINDOW),
    *(ROPE_FACTORS, ROPE_LONG_FACTORS, ROPE_CONTEXT, ROPE_ATTENTION, YARN_FAST, YARN_SLOW, YARN_ATTENTION),
)
"""A difference in one of these changes the logits."""

CONFIG_FIELDS = {
    LAYERS: "num_decoder_layers decoder_layers num_hidden_layers",
    HIDDEN: "hidden_size",
    VOCABULARY: "decoder_vocab_size vocab_size",
    HEADS: "decoder_attention_heads num_attention_heads",
    KV_HEADS: "num_key_value_heads",
    CONTEXT: "max_position_embeddings",
    EPSILON: "rms_norm_eps layer_norm_epsilon layer_norm_eps norm_epsilon",
}
"""For each fact, the fields of transformers' config that may hold it. The first that is set counts."""


@dataclass(frozen=True)
class Fact:
    """One item of a model's metadata, as one file states it."""

    value: Any
    """A tuple has an entry for each RoPE frequency, and a frozenset holds the tokens that end the output."""
    field: str
    """Where the file says so."""
    stated: bool = True
    """Whether the file states the value. If not, it is the engine's default."""
    also: Collection[Any] = ()
    """Other values that the same model's files name, as for end tokens."""
    tolerance: float = 2.0**-22
    """A relative tolerance. Files hold their numbers in float32."""

    def __str__(self) -> str:
        if isinstance(self.value, frozenset):
            return f"{{{', '.join(map(str, sorted(self.value)))}}}" if self.value else "empty"
        if self.value is None:
            shown = "none"
        else:
            shown = f"{self.value:.7g}" if isinstance(self.value, float) else f"{self.value}"
        return shown if self.stated else f"not set, which means {shown}"

    def allows(self, other: Fact) -> bool:
        """Whether a converted file's fact agrees with this one of the original."""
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
    shown = str(original), str(converted)
    if isinstance(original.value, tuple):
        shown = _tables_in_words(original.value, converted.value)
    return {
        "name": name,
        "original": shown[0],
        "converted": shown[1],
        "field": converted.field,
        "same": original.allows(converted),
        "original_value": _stored(original.value),
        "converted_value": _stored(converted.value),
    }


def _tables_in_words(original: tuple[float, ...], converted: tuple[float, ...]) -> tuple[str, str]:
    """Two tables of RoPE factors, each by its value at the frequency where they differ most."""
    if len(original) != len(converted) or not original:
        return f"a table of {len(original)} frequencies", f"a table of {len(converted)} frequencies"
    gaps = [
        abs(expected - actual) if math.isfinite(actual) else math.inf
        for expected, actual in zip(original, converted, strict=True)
    ]
    worst = max(reversed(range(len(gaps))), key=gaps.__getitem__)
    where = f"at frequency {worst + 1} of {len(original)}"
    return f"{original[worst]:.5g} {where}", f"{converted[worst]:.5g} {where}"


def _stored(value: Any) -> Any:
    """A fact's value as JSON, which has no sets, no NaN and no infinity."""
    if isinstance(value, frozenset):
        return sorted(value)
    if isinstance(value, tuple):
        return list(map(_stored, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def kind(encoder_decoder: bool, field: str) -> Fact:
    return Fact("encoder-decoder" if encoder_decoder else "one stack", field)


def scaling(kind: str | None, factor: float | None) -> str | None:
    """One spelling of RoPE scaling. Kinds that are stored as a table share one name, and ``rope`` has their values."""
    if kind in (None, "none", "default") or (kind == "linear" and factor in (None, 0, 1)):
        return None
    return f"{kind} x{factor:g}" if kind in ("linear", "yarn", "dynamic") and factor else "by frequency"
