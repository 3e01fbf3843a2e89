"""From a prompt to its token ids, or to the reason why a model cannot take it."""

from __future__ import annotations

from inferdiff.core.errors import UsageError, first_line
from inferdiff.inputs.chat_templates import rendered
from inferdiff.inputs.prompts import PromptEntry
from inferdiff.models.text import CheckpointText, Text

_HEAD = 100_000
"""In characters. A text of many megabytes takes long to split, and its head alone shows that it cannot fit."""


def encode(text: Text, entry: PromptEntry, context: int, room: int | None) -> list[int]:
    """The token ids of a prompt. ``room`` is what the context leaves beside the output, or None for no limit."""
    try:
        chat = rendered(text, entry.prompt)
    except Exception as error:
        raise UsageError(f"{entry.where}: the chat template refuses this prompt ({first_line(error)}).") from error
    try:
        head = _head_that_cannot_fit(text, chat or _all_text_of(entry), context) if room is not None else None
        tokens = head or _tokens_of(text, entry, chat)
    except Exception as error:
        raise UsageError(f"{entry.where}: the tokenizer refuses this prompt ({first_line(error)}).") from error
    if not tokens:
        raise UsageError(f"{entry.where}: the tokenizer makes no tokens of this prompt.")
    if room is not None and len(tokens) > room:
        length = f"over {len(tokens):,}" if head else f"{len(tokens):,}"
        raise UsageError(
            f"{entry.where} is {length} tokens long. The model's context of {context:,} "
            f"leaves room for {room:,} beside the output."
        )
    return tokens


def _all_text_of(entry: PromptEntry) -> str:
    content = entry.content
    return content if isinstance(content, str) else "\n".join(message["content"] for message in content)


def _head_that_cannot_fit(text: Text, prompt: str, context: int) -> list[int] | None:
    """The tokens of a huge prompt's head, if they alone fill the context twice."""
    characters = max(_HEAD, 20 * context)
    if len(prompt) <= characters:
        return None
    tokens = text.encode(prompt[:characters])
    return tokens if len(tokens) >= 2 * context else None


def _tokens_of(text: Text, entry: PromptEntry, chat: str | None) -> list[int]:
    if chat is not None and isinstance(text, CheckpointText):  # the template has put the control tokens
        return list(text.tokenizer(chat, add_special_tokens=False)["input_ids"])
    return text.encode(entry.content)
