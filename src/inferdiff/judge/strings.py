"""Say what kind of characters a text holds, on which two tokenizers disagree."""

from __future__ import annotations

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
