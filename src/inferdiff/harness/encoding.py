"""From a prompt to its token ids, or to the reason why a model cannot take it."""

from __future__ import annotations

from inferdiff.errors import UsageError, first_line
from inferdiff.harness.prompts import Prompt
from inferdiff.models.text import Text


def encode(text: Text, prompt: Prompt, context: int, room: int | None) -> list[int]:
    """``room`` is what the context leaves beside the output. Without it, any length will do."""
    try:
        tokens = text.encode(prompt.content)
    except Exception as error:
        raise UsageError(f"{prompt.where}: the tokenizer refuses this prompt ({first_line(error)}).") from error
    if not tokens:
        raise UsageError(f"{prompt.where}: the tokenizer makes no tokens of this prompt.")
    if room is not None and len(tokens) > room:
        raise UsageError(
            f"{prompt.where} is {len(tokens):,} tokens long. The model's context of {context:,} "
            f"leaves room for {room:,} beside the output."
        )
    return tokens
