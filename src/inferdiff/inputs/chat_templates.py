"""What a model's chat template makes of the user's conversations, and what it leaves out of them."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from inferdiff.inputs.field_names import quoted
from inferdiff.inputs.prompts import Prompt
from inferdiff.models.text import CheckpointText, Text

_Part = tuple[str, str]
"""Something that a template may pass over: the tools, the messages of a role, or a key of a message."""

_TOOLS: _Part = ("tools", "")
_PLAIN_KEYS = ("role", "content", "tool_call_id", "id")
_MOST_PARTS, _MOST_TRIALS = 40, 50


def rendered(text: Text, prompt: Prompt) -> str | None:
    """None unless the prompt is a conversation, and the checkpoint has a template."""
    if isinstance(prompt.content, str) or not isinstance(text, CheckpointText) or not text.tokenizer.chat_template:
        return None
    apply = text.tokenizer.apply_chat_template
    return str(apply(prompt.content, tools=prompt.tools, add_generation_prompt=True, tokenize=False))


def losses(model: str, text: Text, prompts: Sequence[Prompt]) -> str | None:
    """A sentence on what the model does not get to see of the conversations."""
    chats = [prompt for prompt in prompts if not isinstance(prompt.content, str)]
    holders = defaultdict(list)
    for prompt in chats:
        for part in dict.fromkeys(_parts(prompt)):
            holders[part].append(prompt)
    parts = sorted(holders, key=lambda part: part != _TOOLS)[:_MOST_PARTS]
    if not text.can_encode:  # the engine's own tokenizer, which is not loaded yet
        said = [" It is not given the tools."] * (_TOOLS in parts)
        if unsure := _listed([part for part in parts if part != _TOOLS]):
            said.append(f" Whether it shows {unsure} is not checked.")
        return f"{model} has no original, so its engine renders the conversations.{''.join(said)}" if said else None
    if not isinstance(text, CheckpointText) or not text.tokenizer.chat_template:
        lost = _listed([part for part in parts if part[0] != "role"])
        lines = f'There is no chat template for {model}, so conversations become "role: content" lines'
        return None if not chats else f"{lines}, without {lost}." if lost else f"{lines}."
    ignored = [part for part in parts if any(_ignores(text, each, part) for each in holders[part][:_MOST_TRIALS])]
    return f"The chat template of {model} leaves out {_listed(ignored)}." if ignored else None


def _parts(prompt: Prompt) -> Iterator[_Part]:
    assert not isinstance(prompt.content, str)
    yield from [_TOOLS] * bool(prompt.tools)
    for message in prompt.content:
        if message["role"] not in ("user", "assistant"):
            yield "role", message["role"]
        yield from (("key", key) for key in message if key not in _PLAIN_KEYS)


def _ignores(text: Text, prompt: Prompt, part: _Part) -> bool:
    """Whether the template makes the same text when the part is changed."""
    assert not isinstance(prompt.content, str)
    kind, name = part
    if kind == "tools":
        other = replace(prompt, tools=None)
    elif kind == "role":
        marked = [
            each | {"content": f"{each['content']}!"} if each["role"] == name else each for each in prompt.content
        ]
        other = replace(prompt, content=marked)
    else:
        other = replace(prompt, content=[{key: each[key] for key in each if key != name} for each in prompt.content])
    with contextlib.suppress(Exception):  # a template that fails without a part does read it
        return rendered(text, prompt) == rendered(text, other)
    return False


def _listed(parts: Sequence[_Part]) -> str:
    words = {"tools": "the tools", "role": "the messages of the role {}", "key": "a message's {}"}
    names = [words[kind].format(quoted(name)) for kind, name in parts]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
