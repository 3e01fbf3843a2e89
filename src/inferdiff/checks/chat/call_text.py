"""Read calls of tools from generated text, and compare their values exactly. It knows no model's format."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from inferdiff.core.documents import parse

_ESCAPES = re.compile(r'(\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?")


def _number(text: str) -> float | int:
    """The value of a number in JSON, which has only one kind of them: 2.0 is 2."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


_DECODER = json.JSONDecoder(parse_float=_number)


@dataclass(frozen=True, eq=False)
class WrittenCall:
    """A call of a tool as a model wrote it, with its arguments parsed."""

    name: str
    arguments: dict[str, Any]

    def equals(self, other: WrittenCall) -> bool:
        return self.name == other.name and canonical(self.arguments) == canonical(other.arguments)

    def __str__(self) -> str:
        return f"{self.name}({json.dumps(self.arguments, ensure_ascii=False)})"


def canonical(value: Any) -> str:
    """A text that is equal for equal JSON values, in any order of keys. Python's own == takes true for 1."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def object_in(text: str) -> dict[str, Any] | None:
    """The JSON object that the whole text is, if it is one."""
    with contextlib.suppress(ValueError):
        value = parse(text, _DECODER.decode)
        return value if isinstance(value, dict) else None
    return None


def json_calls(text: str) -> list[WrittenCall]:
    """The calls that are written as JSON objects with a name and arguments, in order."""
    calls = []
    end_of_last = 0
    for start, end, value in _objects(text):
        arguments = value.get("arguments", value.get("parameters"))
        if start >= end_of_last and isinstance(value.get("name"), str) and isinstance(arguments, dict):
            calls.append(WrittenCall(value["name"], arguments))
            end_of_last = end
    return calls


def is_spelled_in(call: WrittenCall, text: str) -> bool:
    """Whether the text has the call's name and each of its values, in whatever format."""
    if call.name not in text:
        return False
    if in_json := [written for written in json_calls(text) if written.name == call.name]:
        return any(map(call.equals, in_json))
    # Some formats write the name apart, and only the arguments as JSON.
    same_keys = [value for _, _, value in _objects(text) if value and value.keys() == call.arguments.keys()]
    if same_keys:
        return canonical(call.arguments) in map(canonical, same_keys)
    return all(_has_value(text, value) for value in _leaves(call.arguments))


def squeezed(text: str) -> str:
    """The text without white space and JSON's escapes, in which a model's layout may differ from its template's."""
    return "".join(_unescaped(text).split())


def _unescaped(text: str) -> str:
    return _ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), text)


def _objects(text: str) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """Each JSON object in the text, nested ones too, with its start and its end."""
    for brace in re.finditer(r"\{", text):
        with contextlib.suppress(ValueError, RecursionError):
            value, end = _DECODER.raw_decode(text, brace.start())
            yield brace.start(), end, value


def _leaves(value: Any) -> Iterator[Any]:
    """All keys and plain values within a JSON value."""
    if isinstance(value, dict):
        yield from value
        yield from _leaves(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _has_value(text: str, value: Any) -> bool:
    if value is None:
        return True  # formats spell it in too many ways
    if isinstance(value, bool):
        return str(value).lower() in text.lower()
    if isinstance(value, str):
        return value in text or value in _unescaped(text).replace("\\'", "'")
    return any(number == str(value) or _number(number) == value for number in _NUMBER.findall(text))
