"""From a prompt to its token ids, or to the reason why a model cannot take it."""

from __future__ import annotations

from inferdiff.core.errors import UsageError, first_line
from inferdiff.inputs.chat_templates import rendered
from inferdiff.inputs.prompts import PromptEntry
from inferdiff.models.text import CheckpointText, Text

_HEAD = 100_000
"""Characters. A text of many megabytes takes long to split, and its head alone shows that it cannot fit."""


def encode(text: Text, prompt: PromptEntry, context: int, room: int | None) -> list[int]:
    """``room`` is what the context leaves beside the output. Without it, any length will do."""
    content, head = prompt.content, max(_HEAD, 20 * context)
    try:
        chat = rendered(text, prompt.prompt)
    except Exception as error:
        raise UsageError(f"{prompt.where}: the chat template refuses this prompt ({first_line(error)}).") from error
    whole = chat or (content if isinstance(content, str) else "\n".join(turn["content"] for turn in content))
    try:
        tokens = text.encode(whole[:head]) if room is not None and len(whole) > head else []
        if not (is_cut := bool(tokens) and len(tokens) >= 2 * context):
            if chat is not None and isinstance(text, CheckpointText):  # the template has put the control tokens
                tokens = list(text.tokenizer(chat, add_special_tokens=False)["input_ids"])
            else:
                tokens = text.encode(content)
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
