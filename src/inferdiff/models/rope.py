"""RoPE scaling by its values. Formats state one scaling in different ways: by its parameters, or as a table."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from inferdiff.models import facts
from inferdiff.models.facts import Fact, Facts

_COMPUTED = 1e-4
"""A tolerance. Converters compute a table in float32, and configs hold an attention factor with a few digits."""
YARN_BETAS = {facts.YARN_FAST: ("beta_fast", 32.0), facts.YARN_SLOW: ("beta_slow", 1.0)}
"""The field and the default of each of YaRN's two bounds."""


def table(factors: Iterable[float], field: str, tolerance: float = 0.0) -> Fact:
    """What each frequency is divided by, the highest first."""
    return Fact(tuple(map(float, factors)), field, tolerance=max(tolerance, _COMPUTED))


def llama3_factors(base: float, size: int, factor: float, low: float, high: float, context: float) -> list[float]:
    """Frequencies that turn fewer than ``low`` times within ``context`` are slowed, and those past ``high`` are not."""
    turns = context * base ** -(np.arange(0, size, 2) / size) / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high != low else (turns > high).astype(float)
    return list(1 / (kept + (1 - kept) / factor))


def scaling_facts(rope: Mapping[str, Any], config: Any) -> Facts:
    """The facts in the ``rope_parameters`` of a config of transformers."""
    context = getattr(config, "max_position_embeddings", 1)
    kind = rope["rope_type"]
    trained = rope.get("original_max_position_embeddings") or context
    factor = rope.get("factor") or (context / trained if kind in ("yarn", "longrope") else None)
    known = {facts.ROPE_SCALING: Fact(facts.scaling(kind, factor), "rope_parameters")}
    if kind == "llama3":
        head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        size = int(head * rope.get("partial_rotary_factor", 1))
        low = rope["low_freq_factor"]
        high = rope["high_freq_factor"]
        factors = llama3_factors(rope["rope_theta"], size, rope["factor"], low, high, trained)
        known[facts.ROPE_FACTORS] = table(factors, "rope_parameters")
    if kind not in ("yarn", "longrope") or not factor:
        return known
    known[facts.ROPE_CONTEXT] = Fact(trained, "original_max_position_embeddings")
    growth = math.log(max(factor, 1))
    given = rope.get("attention_factor")
    if kind == "longrope":
        known[facts.ROPE_FACTORS] = table(rope["short_factor"], "short_factor")
        known[facts.ROPE_LONG_FACTORS] = table(rope["long_factor"], "long_factor")
        name = facts.ROPE_ATTENTION
        value = given or math.sqrt(1 + growth / math.log(trained))
    else:
        known |= {name: Fact(float(rope.get(key) or usual), key) for name, (key, usual) in YARN_BETAS.items()}
        name = facts.YARN_ATTENTION
        value = given / (1 + 0.1 * growth) if given else 1.0
    if not any("mscale" in key for key in rope):  # DeepSeek and Phi-MoE scale attention by rules of their own
        known[name] = Fact(float(value), "attention_factor", tolerance=_COMPUTED)
    return known
