"""What a model's chat template makes of the user's conversations, and what it leaves out of them."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from inferdiff.core.prompt import ChatPrompt, Message, Prompt
from inferdiff.inputs.field_names import quoted
from inferdiff.inputs.prompts import PromptEntry
from inferdiff.models.text import CheckpointText, Text


class _Part(NamedTuple):
    """Something that a template may pass over: the tools, the messages of a role, or a key of a message."""

    kind: Literal["tools", "role", "key"]
    name: str


_TOOLS = _Part("tools", "")
_PLAIN_KEYS = ("role", "content", "tool_call_id", "id")
_MOST_PARTS = 40
_MOST_TRIALS = 50
"""The conversations that are rendered with and without one part."""


def rendered(text: Text, prompt: Prompt) -> str | None:
    """The text that the chat template makes of a conversation. None for another prompt, or without a template."""
    if not isinstance(prompt, ChatPrompt) or not isinstance(text, CheckpointText) or not text.tokenizer.chat_template:
        return None
    apply = text.tokenizer.apply_chat_template
    return str(apply(prompt.messages, tools=prompt.tools, add_generation_prompt=True, tokenize=False))


def losses(model: str, text: Text, entries: Sequence[PromptEntry]) -> str | None:
    """A sentence on what the model does not get to see of the conversations, or None if it sees everything."""
    chats = [entry.prompt for entry in entries if isinstance(entry.prompt, ChatPrompt)]
    if not chats:
        return None
    chats_with: dict[_Part, list[ChatPrompt]] = defaultdict(list)
    for chat in chats:
        for part in dict.fromkeys(_parts_of(chat)):
            chats_with[part].append(chat)
    parts = sorted(chats_with, key=lambda part: part != _TOOLS)[:_MOST_PARTS]
    if not text.can_encode:  # the engine has its own tokenizer, which is not loaded yet
        return _losses_without_an_original(model, parts)
    if not isinstance(text, CheckpointText) or not text.tokenizer.chat_template:
        return _losses_without_a_template(model, parts)
    ignored = [part for part in parts if any(_ignores(text, chat, part) for chat in chats_with[part][:_MOST_TRIALS])]
    return f"The chat template of {model} leaves out {_listed(ignored)}." if ignored else None


def _losses_without_an_original(model: str, parts: Sequence[_Part]) -> str | None:
    if not parts:
        return None
    sentences = [f"{model} has no original, so its engine renders the conversations."]
    if _TOOLS in parts:
        sentences.append("It is not given the tools.")
    if unchecked := [part for part in parts if part != _TOOLS]:
        sentences.append(f"Whether it shows {_listed(unchecked)} is not checked.")
    return " ".join(sentences)


def _losses_without_a_template(model: str, parts: Sequence[_Part]) -> str:
    sentence = f'There is no chat template for {model}, so conversations become "role: content" lines'
    if lost := [part for part in parts if part.kind != "role"]:
        return f"{sentence}, without {_listed(lost)}."
    return f"{sentence}."


def _parts_of(chat: ChatPrompt) -> Iterator[_Part]:
    if chat.tools:
        yield _TOOLS
    for message in chat.messages:
        if message["role"] not in ("user", "assistant"):
            yield _Part("role", message["role"])
        for key in message:
            if key not in _PLAIN_KEYS:
                yield _Part("key", key)


def _ignores(text: Text, chat: ChatPrompt, part: _Part) -> bool:
    """Whether the template makes the same text when the part is changed."""
    if part == _TOOLS:
        changed = replace(chat, tools=None)
    else:
        changed = replace(chat, messages=[_with_part_changed(message, part) for message in chat.messages])
    with contextlib.suppress(Exception):  # a template that fails without a part does read it
        return rendered(text, chat) == rendered(text, changed)
    return False


def _with_part_changed(message: Message, part: _Part) -> Message:
    if part.kind == "key":
        return {key: message[key] for key in message if key != part.name}
    if message["role"] == part.name:
        return message | {"content": f"{message['content']}!"}
    return message


def _listed(parts: Sequence[_Part]) -> str:
    wording = {"tools": "the tools", "role": "the messages of the role {}", "key": "a message's {}"}
    *first, last = (wording[part.kind].format(quoted(part.name)) for part in parts)
    return f"{', '.join(first)} and {last}" if first else last
