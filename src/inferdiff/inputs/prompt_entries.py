"""Read one entry of a prompt file, be it a row or a JSON value: its prompt, and which fields went into that."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from inferdiff.core.errors import UsageError
from inferdiff.core.prompt import Message, Tools
from inferdiff.inputs.conversations import read_messages, read_tools, text_of
from inferdiff.inputs.field_names import Ranks, best_names, listed, plain_name, quoted
from inferdiff.inputs.json_values import require_storable, unpacked

_FORMS = 'a string, {"prompt": "..."} or {"messages": [{"role": "...", "content": "..."}]}'
_REQUEST_KEYS = ("body", "params")
"""Where a line of a batch file holds its request: OpenAI's, and Anthropic's."""
_SYSTEM = ("system", "systemprompt", "systemmessage")
_TOOLS = ("tool", "function")


@dataclass
class Reading:
    """What has been read of one entry, and what has not. The run's summary tells the user of both."""

    where: str
    content: str | list[Message] = ""
    tools: Tools | None = None
    used: list[str] = field(default_factory=list)
    """The names of the fields that reach the model."""
    unused: list[str] = field(default_factory=list)
    parts_left_out: list[str] = field(default_factory=list)
    """The types of the parts of messages that are not text."""
    answer_left_out: bool = False
    """Whether the conversation ended with an answer, which is for the model to give."""


def read_entry(entry: Any, where: str, ranks: Ranks, shared: dict[str, Any]) -> Reading:
    """Reads an entry. ``shared`` holds the fields that stand beside the list of entries, and so apply to each."""
    reading = Reading(where)
    own = entry if isinstance(entry, dict) else {}
    request_key = _key_of_request(own, ranks)
    if request_key:
        reading.unused = [name for name in own if name != request_key and _is_set(own[name])]
        own = own[request_key]

    def full_name(name: str) -> str:
        return f"{request_key}.{name}" if request_key and name in own else name

    fields = shared | own
    if isinstance(entry, dict):
        _take_prompt(reading, own, ranks, is_request=bool(request_key))
    else:
        reading.content = _content(reading, entry, "")
    _take_context(reading, fields, is_request=bool(request_key))
    reading.unused += [full_name(name) for name in fields if name not in reading.used and _is_set(fields[name])]
    reading.used = [full_name(name) for name in reading.used]
    require_storable([reading.content, reading.tools], where)
    return reading


def _key_of_request(fields: dict[str, Any], ranks: Ranks) -> str | None:
    """The key under which the entry holds a request, if it is a line of a batch file."""
    if best_names(fields, ranks):
        return None
    return next((key for key in _REQUEST_KEYS if isinstance(fields.get(key), dict)), None)


def _take_prompt(reading: Reading, fields: dict[str, Any], ranks: Ranks, *, is_request: bool) -> None:
    """Sets the content from the field that holds the prompt. In a request, "instructions" is the system prompt."""
    where = reading.where
    names = best_names((name for name in fields if not (is_request and name == "instructions")), ranks)
    if not names:
        has = f"It has {listed(fields) or 'no fields'}"
        raise UsageError(f'{where} is not a prompt. {has}. Name the field of the prompt "prompt" or "messages".')
    spelt = {plain_name(name): name for name in names}
    is_alpaca = len(spelt) == len(names) and spelt.keys() - {"text"} == {"instruction", "input"}
    if is_alpaca:
        reading.used = [spelt["instruction"], spelt["input"]]
        texts = [_string(fields[name], name, where) for name in reading.used if _is_set(fields[name])]
        reading.content = [{"role": "user", "content": _content(reading, "\n\n".join(texts), "")}]
        return
    names = [name for name in names if fields[name] is not None] or names[:1]
    has_both_forms = len(names) == 2 and spelt.keys() == {"prompt", "message"}
    if has_both_forms and _is_a_turn_of(fields[spelt["prompt"]], fields[spelt["message"]]):
        names = [spelt["message"]]
    if len(names) > 1:
        both = f"{quoted(names[0])} and {quoted(names[1])}"
        advice = "Keep one" if "message" in spelt else 'Name one of them, and only one, "prompt"'
        raise UsageError(f"{where} has both {both}, among {listed(fields)}. {advice}.")
    [name] = names
    reading.used = [name]
    reading.content = _content(reading, fields[name], name)
    if is_request and plain_name(name) == "input":
        reading.content = _as_messages(reading.content)


def _is_a_turn_of(prompt: Any, turns: Any) -> bool:
    """Whether a prompt only repeats a message. Data sets repeat the first question as "prompt"."""
    return isinstance(turns, list) and any(isinstance(turn, dict) and turn.get("content") == prompt for turn in turns)


def _content(reading: Reading, value: Any, name: str) -> str | list[Message]:
    """The text or the messages in the field ``name``. The name is empty for an entry that is itself the prompt."""
    where = reading.where
    plain = plain_name(name)
    if plain in ("message", "conversation") and isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["']""", value):
        value = unpacked(value, where)
        if isinstance(value, str):
            raise UsageError(f"{where} has messages in {quoted(name)} that are not JSON. Write them with json.dumps.")
    if value in ("", []) or (value is None and name):
        raise UsageError(f"{where} is an empty prompt. Fill it, or delete it.")
    if isinstance(value, str):
        return value
    if not isinstance(value, list) or not isinstance(value[0], dict):
        raise UsageError(f"{where} is not a prompt. Each entry is {_FORMS}.")
    messages = read_messages(value, where, reading.parts_left_out)
    is_sharegpt = plain == "conversation" or (value[0].get("from") and "role" not in value[0])
    questions = [number for number, message in enumerate(messages, 1) if message["role"] in ("user", "tool")]
    if is_sharegpt and questions:  # that format records the answer too
        reading.answer_left_out = questions[-1] < len(messages)
        return messages[: questions[-1]]
    return messages


def _take_context(reading: Reading, fields: dict[str, Any], *, is_request: bool) -> None:
    """Adds a system prompt, earlier turns and tools, which make a conversation of a text.

    A field that has one of their names and another shape is not used.
    """
    where = reading.where
    system: list[Message] = []
    history: list[Message] = []
    for name, value in fields.items():
        if not _is_set(value):
            continue
        plain = "system" if is_request and name == "instructions" else plain_name(name)
        is_used = False
        if plain in _SYSTEM and not system and (isinstance(value, str) or _is_list_of(dict, value)):
            content = text_of(value, f"{where}, {quoted(name)}", reading.parts_left_out)
            system = [{"role": "system", "content": content}]
            is_used = True
        elif plain in _TOOLS and not reading.tools:
            reading.tools = read_tools(value, where) or None
            is_used = bool(reading.tools)
        elif plain == "history" and not history:
            history = _messages_of_history(unpacked(value, where))
            is_used = bool(history)
        if is_used:
            reading.used.append(name)
    if system or history or reading.tools:
        messages = _as_messages(reading.content)
        if system == messages[:1]:
            system = []
        reading.content = [*system, *history, *messages]


def _messages_of_history(pairs: Any) -> list[Message]:
    """The messages in pairs of a question and its answer. There are none in a value of another shape."""
    if not _is_list_of(list, pairs) or not all(len(pair) == 2 and _is_list_of(str, pair) for pair in pairs):
        return []
    messages = []
    for question, answer in pairs:
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return messages


def _as_messages(content: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def _string(value: Any, name: str, where: str) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{where} has no string in {quoted(name)}. Put its value in quotes.")
    return value


def _is_set(value: Any) -> bool:
    return value not in (None, "", [], {})


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(element, kind) for element in value)
