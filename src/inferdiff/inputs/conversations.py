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
"""The values of ShareGPT's ``from``."""
_TEXT_PARTS = ("text", "input_text", "output_text")


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())


def read_messages(turns: list[Any], where: str, left_out: list[str]) -> list[Message]:
    """``left_out`` gains the type of each part that is not text."""
    return [
        message
        for number, turn in enumerate(turns, 1)
        for message in _messages(turn, f"{where}, message {number}", left_out)
    ]


def read_tools(value: Any, where: str) -> Tools | None:
    """None unless the value is a list of definitions."""
    tools = unpacked(value, where)
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        return None
    return [_tool(tool) for tool in tools]


def text_of(content: Any, where: str, left_out: list[str]) -> str:
    """Parts are joined by line breaks."""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        kind = (
            part.get("type", "text" if "text" in part else next(iter(part), "")) if isinstance(part, dict) else "text"
        )
        if kind not in _TEXT_PARTS:
            left_out.append(str(kind) if isinstance(kind, str) else "untyped")
        elif isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
            texts.append(text)
        else:
            raise UsageError(f'{where} has no text. Its content is a string, or parts such as {{"text": "..."}}.')
    return "\n".join(texts)


def _messages(turn: Any, where: str, left_out: list[str]) -> list[Message]:
    """Anthropic puts the results of tools into a user's message. Each becomes a message of its own."""
    fields = _fields(turn, where)
    content: Any = fields.get("content", "" if fields["role"] == "assistant" else None)
    calls, results, rest = fields.pop("tool_calls", []), [], []
    if not isinstance(calls := unpacked(calls or [], where), list) or not all(isinstance(each, dict) for each in calls):
        raise UsageError(f'{where} has "tool_calls" that are not a list of objects.')
    for part in content if isinstance(content, list) else [content]:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "tool_use":
            calls.append({"id": part.get("id"), "name": part.get("name"), "arguments": part.get("input", {})})
        elif kind == "tool_result":
            said = text_of(part.get("content", ""), where, left_out)
            results.append({"role": "tool", "content": said, "tool_call_id": part.get("tool_use_id")})
        else:
            rest.append(part)
    fields["content"] = text_of(rest, where, left_out)
    if calls:
        fields["tool_calls"] = [_call(call, where) for call in calls]
    return results if results and not rest else [*results, fields]


def _fields(turn: Any, where: str) -> Message:
    """A template tests whether a key is there, so one that is null goes. It would take "User" for an unknown role."""
    if not isinstance(turn, dict):
        raise UsageError(f'{where} is not a message, which is {{"role": "...", "content": "..."}}.')
    own = ("role", "content", "from", "value")
    fields = {
        plain if (plain := plain_name(name)) in own and plain not in turn else name: value
        for name, value in turn.items()
        if value is not None
    }
    if isinstance(role := fields.get("role"), str):
        return fields | {"role": _ROLES.get(plain_name(role), role)}
    if not isinstance(speaker := fields.pop("from", None), str):
        raise UsageError(f'{where} has no "role", such as "user" or "assistant".')
    if (role := _SPEAKERS.get(plain_name(speaker))) is None:
        raise UsageError(f'{where} is from {quoted(speaker)}. Write "human", "gpt", "system" or "tool" there.')
    said = fields.pop("value", fields.get("content"))
    if plain_name(speaker) == "functioncall" and isinstance(calls := unpacked(said, where), dict | list):
        return fields | {"role": role, "content": "", "tool_calls": calls if isinstance(calls, list) else [calls]}
    return fields | {"role": role, "content": "" if said is None and "tool_calls" in fields else said}


def _call(call: dict[str, Any], where: str) -> dict[str, Any]:
    """OpenAI sends the arguments as a string of JSON, and a template expects an object."""
    if "function" not in call and "name" in call:
        function = {name: call[name] for name in ("name", "arguments") if name in call}
        call = {name: call[name] for name in call if name not in function} | {"type": "function", "function": function}
    function = call.get("function", {})
    if isinstance(function, dict) and isinstance(arguments := unpacked(function.get("arguments"), where), dict):
        return call | {"function": function | {"arguments": arguments}}
    return call


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if "name" not in tool or "function" in tool or tool.get("type", "function") != "function":
        return tool
    function = {"parameters" if name == "input_schema" else name: tool[name] for name in tool if name != "type"}
    return {"type": "function", "function": function}
