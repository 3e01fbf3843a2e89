"""JSON from a prompt file, within the limits of what can be rendered and stored."""

from __future__ import annotations

import ast
import json
import re
from typing import Any

from inferdiff.core.documents import BeyondLimits, parse
from inferdiff.core.errors import UsageError


def parsed(text: str, where: str) -> Any:
    """The value of a JSON text. Bad syntax stays a ``JSONDecodeError``: the caller knows whether it had to be JSON."""
    try:
        return parse(text)
    except BeyondLimits as error:
        raise UsageError(f"{where} {error}.") from error


def why_not_json(error: json.JSONDecodeError) -> str:
    """Why a text is not JSON: the parser's words, unless it stopped at what people often leave in a file."""
    rest = error.doc[error.pos :]
    if rest.startswith("```"):
        return "it is a Markdown fence. Delete the lines with ```"
    if rest.startswith(("#", "//", "/*")):
        return "JSON has no comments. Delete this one"
    if rest.startswith(("}", "]")) and error.doc[: error.pos].rstrip().endswith(","):
        return f"a comma stands before {rest[0]}. Delete it"
    if rest.startswith(("'", "None", "True", "False", "nan", "inf", "-inf")):
        return "it has values as Python prints them. Write it with json.dumps"
    return error.msg


def unpacked(value: Any, where: str) -> Any:
    """The value that a string holds as JSON, or else the value itself."""
    try:
        return parsed(value, where) if isinstance(value, str) else value
    except json.JSONDecodeError:
        return value


def messages_in(cell: str, where: str) -> list[Any] | None:
    """The conversation that a cell of a table holds: as JSON, or as pandas prints a list."""
    if not re.fullmatch(r"""\s*\[\s*\{\s*(["'])(role|content|from|value)\1\s*:.*\}\s*\]\s*""", cell, re.DOTALL):
        return None
    messages = unpacked(cell, where)
    if isinstance(messages, str):
        try:
            messages = parsed(json.dumps(ast.literal_eval(cell.strip())), where)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
            raise UsageError(f"{where} has messages that are not JSON. Write them with json.dumps.") from error
    return list(messages)


def require_storable(value: Any, where: str) -> None:
    """Refuses a lone surrogate. A prompt goes to tokenizers, workers and stored results, which take only Unicode."""
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise UsageError(f"{where} holds {half!a}, which is half of a character. Complete it, or delete it.") from error
