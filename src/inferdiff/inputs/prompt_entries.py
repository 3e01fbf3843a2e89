"""One entry of a prompt file, be it a row or a JSON value: its prompt, and the fields that are and are not in it."""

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
_REQUESTS = ("body", "params")
"""Where a batch of OpenAI's and of Anthropic's holds a request."""
_SYSTEM = ("system", "systemprompt", "systemmessage")
_TOOLS = ("tool", "function")


@dataclass
class Entry:
    where: str
    content: str | list[Message] = ""
    tools: Tools | None = None
    used: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    parts_left_out: list[str] = field(default_factory=list)
    answer_left_out: bool = False


def read_entry(value: Any, where: str, ranks: Ranks, shared: dict[str, Any]) -> Entry:
    """``shared`` holds the fields that stand beside the list of entries, and so apply to each."""
    entry, own, within = Entry(where), value if isinstance(value, dict) else {}, ""
    if not best_names(own, ranks) and (request := next((n for n in _REQUESTS if isinstance(own.get(n), dict)), None)):
        entry.unused = [name for name in own if name != request and _is_set(own[name])]
        own, within = own[request], f"{request}."
    fields = shared | own
    if isinstance(value, dict):
        _take_prompt(entry, own, ranks, is_request=bool(within))
    else:
        entry.content = _content(entry, value, "")
    _take_context(entry, fields, is_request=bool(within))
    entry.unused += [within * (n in own) + n for n in fields if n not in entry.used and _is_set(fields[n])]
    entry.used = [within * (name in own) + name for name in entry.used]
    require_storable([entry.content, entry.tools], where)
    return entry


def _take_prompt(entry: Entry, fields: dict[str, Any], ranks: Ranks, *, is_request: bool) -> None:
    where = entry.where
    names = best_names((name for name in fields if not (is_request and name == "instructions")), ranks)
    if not names:
        has = f"It has {listed(fields) or 'no fields'}"
        raise UsageError(f'{where} is not a prompt. {has}. Name the field of the prompt "prompt" or "messages".')
    plain = {plain_name(name): name for name in names}
    if len(plain) == len(names) and plain.keys() - {"text"} == {"instruction", "input"}:  # Alpaca
        entry.used = [plain["instruction"], plain["input"]]
        texts = [_string(fields[name], name, where) for name in entry.used if _is_set(fields[name])]
        entry.content = [{"role": "user", "content": _content(entry, "\n\n".join(texts), "")}]
        return
    names = [name for name in names if fields[name] is not None] or names[:1]
    if len(names) == 2 and plain.keys() == {"prompt", "message"}:  # data sets repeat the first question as "prompt"
        prompt, turns = fields[plain["prompt"]], fields[plain["message"]]
        if isinstance(turns, list) and any(isinstance(turn, dict) and turn.get("content") == prompt for turn in turns):
            names = [plain["message"]]
    if len(names) > 1:
        both = f"{quoted(names[0])} and {quoted(names[1])}"
        advice = "Keep one" if "message" in plain else 'Name one of them, and only one, "prompt"'
        raise UsageError(f"{where} has both {both}, among {listed(fields)}. {advice}.")
    entry.used, entry.content = names, _content(entry, fields[names[0]], names[0])
    if is_request and plain_name(names[0]) == "input":
        entry.content = _as_messages(entry.content)


def _content(entry: Entry, value: Any, name: str) -> str | list[Message]:
    where, plain = entry.where, plain_name(name)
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
    messages = read_messages(value, where, entry.parts_left_out)
    if plain == "conversation" or (value[0].get("from") and "role" not in value[0]):  # ShareGPT records the answer too
        asked = max((at for at, each in enumerate(messages, 1) if each["role"] in ("user", "tool")), default=None)
        entry.answer_left_out = asked is not None and asked < len(messages)
        return messages[:asked]
    return messages


def _take_context(entry: Entry, fields: dict[str, Any], *, is_request: bool) -> None:
    """A system prompt, earlier turns and tools make a conversation of a text. Of another shape, they are not used."""
    where, system, history = entry.where, list[Message](), list[Message]()
    for name, value in fields.items():
        plain = "system" if is_request and name == "instructions" else plain_name(name)
        if not _is_set(value):
            continue
        if plain in _SYSTEM and not system and (isinstance(value, str) or _is_list_of(dict, value)):
            system = [{"role": "system", "content": text_of(value, f"{where}, {quoted(name)}", entry.parts_left_out)}]
        elif plain in _TOOLS and not entry.tools and (tools := read_tools(value, where)):
            entry.tools = tools
        elif plain == "history" and not history and _are_pairs(pairs := unpacked(value, where)):
            turns = (zip(("user", "assistant"), pair, strict=True) for pair in pairs)
            history = [{"role": role, "content": said} for turn in turns for role, said in turn]
        else:
            continue
        entry.used.append(name)
    if system or history or entry.tools:
        messages = _as_messages(entry.content)
        entry.content = [*(system if system != messages[:1] else ()), *history, *messages]


def _as_messages(content: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def _string(value: Any, name: str, where: str) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{where} has no string in {quoted(name)}. Put its value in quotes.")
    return value


def _is_set(value: Any) -> bool:
    return value not in (None, "", [], {})


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, kind) for each in value)


def _are_pairs(value: Any) -> bool:
    return _is_list_of(list, value) and all(len(pair) == 2 and _is_list_of(str, pair) for pair in value)
