"""Values as Python source. Whatever a value holds, it stays a value."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping
from typing import Any

_WIDTH = 116


def literal(value: Any) -> str:
    if isinstance(value, str):
        return '"' + "".join('\\"' if char == '"' else _escaped(char) for char in value) + '"'
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{literal(key)}: {literal(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(literal, value)) + "]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if value is None or type(value) in (bool, int, float):
        return repr(value)
    raise TypeError(f"{type(value).__name__} has no literal")


def assignment(value: Any, name: str) -> str:
    return f"{name} = {_wrapped(value, '', len(name) + 3)}"


def prose(text: str) -> str:
    """For a docstring or a comment."""
    lines = textwrap.wrap(text, _WIDTH, break_long_words=False, break_on_hyphens=False, expand_tabs=False)
    return "\n".join("".join(map(_escaped, line)).replace('"""', '\\"\\"\\"') for line in lines)


def _escaped(char: str) -> str:
    return "\\\\" if char == "\\" else char if char.isprintable() else ascii(char)[1:-1]


def _wrapped(value: Any, indent: str, used: int) -> str:
    whole, inner = literal(value), f"{indent}    "
    if used + len(whole) <= _WIDTH or not isinstance(value, Mapping | list | tuple):
        return whole
    if isinstance(value, Mapping):
        heads = [f"{literal(key)}: " for key in value]
        items = [
            head + _wrapped(each, inner, len(inner + head)) for head, each in zip(heads, value.values(), strict=True)
        ]
    else:
        items = [_wrapped(each, inner, len(inner)) for each in value]
    lines = [inner + items[0] + ","]
    for item in items[1:]:
        if "\n" in item or "\n" in lines[-1] or len(lines[-1]) + len(item) + 2 > _WIDTH:
            lines.append(f"{inner}{item},")
        else:
            lines[-1] += f" {item},"
    return "\n".join([whole[0], *lines, indent + whole[-1]])
