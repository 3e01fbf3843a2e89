"""What the tokens of a reply spell together. Each alone may be harmless, and all of them the API key."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from inferdiff.core.serving import Exchange, Reply, ScheduleReplies
from inferdiff.models.text import Text


def spelled_texts(result: Any, text: Text) -> Iterator[str]:
    """For the result of any call: each output by its ids, and by the texts and the bytes that are listed for it."""
    if isinstance(result, Exchange):
        for choice in result.response.choices:
            steps = choice.logprobs
            yield "".join(step.token for step in steps if isinstance(step.token, str))
            yield b"".join(step.raw_bytes for step in steps).decode(errors="replace")
            yield _decoded([step.token for step in steps if isinstance(step.token, int)], text)
            yield _decoded(choice.token_ids, text)
            listed = {spelling for step in steps for spelling in (*step.spellings.values(), *step.top_bytes.values())}
            yield from (spelling.decode(errors="replace") for spelling in listed)
            yield from {name for step in steps for name, _ in step.top if isinstance(name, str)}
    elif isinstance(result, Reply):
        yield _decoded(list(result.tokens), text)
    elif isinstance(result, ScheduleReplies):
        yield from spelled_texts(result.replies, text)
    elif isinstance(result, list):
        for reply in result:
            yield from spelled_texts(reply, text)


def _decoded(tokens: list[int], text: Text) -> str:
    """Without a tokenizer, nobody reads a text from the ids."""
    return text.decode([token for token in tokens if 0 <= token < 1 << 31]) if text.can_encode else ""
