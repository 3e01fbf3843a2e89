"""Shrink a text on which two tokenizers disagree, and say what kind of characters are left."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import regex

_CLASSES = {
    "control characters": r"(?![\t\n\r])[\p{Cc}\p{Cf}\p{Co}\p{Cn}]",
    "combining marks": r"\p{M}",
    "emoji": r"(?!\p{ASCII})\p{Emoji_Presentation}",
    "digits": r"\p{N}",
    "non-Latin letters": r"(?!\p{Latin})\p{L}",
    "accented letters": r"(?!\p{ASCII})\p{L}",
    "punctuation or symbols": r"[\p{P}\p{S}]",
    "letters": r"\p{L}",
}
"""Patterns for the classes of characters, the most unusual first."""


def character_class(text: str) -> str:
    """The most unusual class of characters that the text holds."""
    for name, pattern in _CLASSES.items():
        if regex.search(pattern, text):
            return name
    return "whitespace"


def shrink(text: str, first_failing: Callable[[Sequence[str]], int | None]) -> str:
    """Cut out ever smaller parts for as long as what is left still fails. No single character of the result can go."""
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
