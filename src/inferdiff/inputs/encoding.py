"""From a prompt to its token ids, or to the reason why a model cannot take it."""

from __future__ import annotations

from inferdiff.core.errors import UsageError, first_line
from inferdiff.inputs.prompts import Prompt
from inferdiff.models.text import Text

_HEAD = 100_000
"""Characters. A text of many megabytes takes long to split, and its head alone shows that it cannot fit."""


def encode(text: Text, prompt: Prompt, context: int, room: int | None) -> list[int]:
    """``room`` is what the context leaves beside the output. Without it, any length will do."""
    content, head = prompt.content, max(_HEAD, 20 * context)
    try:
        is_cut = room is not None and isinstance(content, str) and len(content) > head
        tokens = text.encode(content[:head] if is_cut else content)
        if is_cut and len(tokens) < 2 * context:
            is_cut, tokens = False, text.encode(content)
    except Exception as error:
        raise UsageError(f"{prompt.where}: the tokenizer refuses this prompt ({first_line(error)}).") from error
    if not tokens:
        raise UsageError(f"{prompt.where}: the tokenizer makes no tokens of this prompt.")
    if room is not None and len(tokens) > room:
        raise UsageError(
            f"{prompt.where} is {'over ' * is_cut}{len(tokens):,} tokens long. The model's context of {context:,} "
            f"leaves room for {room:,} beside the output."
        )
    return tokens
