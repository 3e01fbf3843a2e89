"""Passages of plain English, which any language model should find ordinary."""

from __future__ import annotations

import functools
import random

from inferdiff.resources import FIXTURES

UNRELATED_WORDS = (
    *("tiger", "castle", "pencil", "orange", "mirror", "engine", "pepper", "desert", "rabbit", "silver", "bottle"),
    *("planet", "ticket", "cotton", "dragon", "island", "hammer", "butter", "temple", "monkey", "candle", "rocket"),
    *("cheese", "marble", "lemon", "snake", "crown", "shadow", "carpet", "wolf", "drum", "knife"),
)
"""Common nouns that no passage has. Most vocabularies have one token for each."""


@functools.cache
def _packaged() -> tuple[str, ...]:
    paragraphs = (FIXTURES / "prose.txt").read_text(encoding="ascii").split("\n\n")
    return tuple(" ".join(paragraph.split()) for paragraph in paragraphs)


def passages(seed: int = 0) -> list[str]:
    """All passages, in an order that the seed sets. They are independent, and each has about 90 words."""
    return random.Random(seed).sample(_packaged(), len(_packaged()))
