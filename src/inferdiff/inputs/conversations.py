"""Messages and tools in the shapes of OpenAI, Anthropic and ShareGPT, as a chat template takes them."""

from __future__ import annotations

from typing import Any

from inferdiff.core.errors import UsageError
from inferdiff.core.prompt import Message, Tools
from inferdiff.inputs.field_names import plain_name, quoted
from inferdiff.inputs.json_values import unpacked

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_SPEAKERS = _ROLES | {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "functioncall"), "assistant"),
    **dict.fromkeys(("observation", "function", "functionresponse"), "tool"),
}
"""The role for each value of ShareGPT's ``from``."""
_MESSAGE_KEYS = ("role", "content", "from", "value")
_TEXT_PARTS = ("text", "input_text", "output_text")


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())


def read_messages(turns: list[Any], where: str, left_out: list[str]) -> list[Message]:
    """The messages of a conversation. The type of each part that is not text is added to ``left_out``."""
    return [
        message
        for number, turn in enumerate(turns, 1)
        for message in _messages(turn, f"{where}, message {number}", left_out)
    ]


def read_tools(value: Any, where: str) -> Tools | None:
    """The tools in OpenAI's shape, or None unless the value is a list of definitions."""
    tools = unpacked(value, where)
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        return None
    return [_tool_for_a_template(tool) for tool in tools]


def text_of(content: Any, where: str, left_out: list[str]) -> str:
    """The text parts of a content, joined by line breaks. The type of each other part is added to ``left_out``."""
    texts = []
    for part in _parts_of(content):
        kind = _type_of(part)
        if kind not in _TEXT_PARTS:
            left_out.append(kind if isinstance(kind, str) else "untyped")
            continue
        text = part.get("text") if isinstance(part, dict) else part
        if not isinstance(text, str):
            raise UsageError(f'{where} has no text. Its content is a string, or parts such as {{"text": "..."}}.')
        texts.append(text)
    return "\n".join(texts)


def _parts_of(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content]


def _type_of(part: Any) -> Any:
    """The type that a part names. One that names none goes by its keys, as in ``{"image": ...}``."""
    if not isinstance(part, dict):
        return "text"
    if "type" in part:
        return part["type"]
    return "text" if "text" in part else next(iter(part), "")


def _messages(turn: Any, where: str, left_out: list[str]) -> list[Message]:
    """The messages of one turn. Anthropic puts the results of tools into a user's turn, and each becomes a message."""
    message = _with_role(turn, where)
    content = message.get("content", "" if message["role"] == "assistant" else None)
    calls = unpacked(message.pop("tool_calls", None) or [], where)
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise UsageError(f'{where} has "tool_calls" that are not a list of objects.')
    tool_results = []
    other_parts = []
    for part in _parts_of(content):
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "tool_use":
            calls.append({"id": part.get("id"), "name": part.get("name"), "arguments": part.get("input", {})})
        elif kind == "tool_result":
            text = text_of(part.get("content", ""), where, left_out)
            tool_results.append({"role": "tool", "content": text, "tool_call_id": part.get("tool_use_id")})
        else:
            other_parts.append(part)
    message["content"] = text_of(other_parts, where, left_out)
    if calls:
        message["tool_calls"] = [_call_for_a_template(call, where) for call in calls]
    return tool_results if tool_results and not other_parts else [*tool_results, message]


def _with_role(turn: Any, where: str) -> Message:
    """A turn with its role in lower case, since a template would take "User" for an unknown role."""
    if not isinstance(turn, dict):
        raise UsageError(f'{where} is not a message, which is {{"role": "...", "content": "..."}}.')
    message = _with_plain_keys(turn)
    role = message.get("role")
    if isinstance(role, str):
        return message | {"role": _ROLES.get(plain_name(role), role)}
    return _from_sharegpt(message, where)


def _with_plain_keys(turn: dict[str, Any]) -> Message:
    """A turn with "Content" as "content", and without nulls, since a template tests whether a key is there."""
    message = {}
    for key, value in turn.items():
        if value is not None:
            plain = plain_name(key)
            message[plain if plain in _MESSAGE_KEYS and plain not in turn else key] = value
    return message


def _from_sharegpt(message: Message, where: str) -> Message:
    speaker = message.pop("from", None)
    if not isinstance(speaker, str):
        raise UsageError(f'{where} has no "role", such as "user" or "assistant".')
    role = _SPEAKERS.get(plain_name(speaker))
    if role is None:
        raise UsageError(f'{where} is from {quoted(speaker)}. Write "human", "gpt", "system" or "tool" there.')
    content = message.pop("value", message.get("content"))
    if plain_name(speaker) == "functioncall":
        calls = unpacked(content, where)
        if isinstance(calls, dict | list):
            return message | {"role": role, "content": "", "tool_calls": calls if isinstance(calls, list) else [calls]}
    if content is None and "tool_calls" in message:
        content = ""
    return message | {"role": role, "content": content}


def _call_for_a_template(call: dict[str, Any], where: str) -> dict[str, Any]:
    """A tool call in OpenAI's shape, but with its arguments as an object. The API sends them as a string of JSON."""
    if "function" not in call and "name" in call:
        function = {name: call[name] for name in ("name", "arguments") if name in call}
        call = {name: call[name] for name in call if name not in function} | {"type": "function", "function": function}
    function = call.get("function", {})
    arguments = unpacked(function.get("arguments"), where) if isinstance(function, dict) else None
    if isinstance(arguments, dict):
        return call | {"function": function | {"arguments": arguments}}
    return call


def _tool_for_a_template(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool's definition in OpenAI's shape. Anthropic's is flat, and calls the parameters ``input_schema``."""
    if "name" not in tool or "function" in tool or tool.get("type", "function") != "function":
        return tool
    function = {"parameters" if name == "input_schema" else name: tool[name] for name in tool if name != "type"}
    return {"type": "function", "function": function}
