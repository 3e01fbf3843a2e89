"""JSON from a prompt file, within the limits of what can be rendered and stored."""

from __future__ import annotations

import json
import sys
from typing import Any

from inferdiff.core.errors import UsageError

_DEEPEST = 100
_TOO_DEEP = f"is nested too deep: a prompt may have up to {_DEEPEST} levels."


def parsed(text: str, where: str) -> Any:
    """Bad syntax stays a ``JSONDecodeError``, since the caller knows whether the text had to be JSON."""
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        raise
    except RecursionError as error:
        raise UsageError(f"{where} {_TOO_DEEP}") from error
    except ValueError as error:
        most = sys.get_int_max_str_digits()
        raise UsageError(f"{where} holds an integer of more than {most:,} digits. Put it in quotes.") from error


def unpacked(value: Any, where: str) -> Any:
    """The value that a string holds as JSON, or else the value itself."""
    try:
        return parsed(value, where) if isinstance(value, str) else value
    except json.JSONDecodeError:
        return value


def require_storable(value: Any, where: str) -> None:
    """A prompt goes to tokenizers, workers and stored results, which take only Unicode and recurse."""
    level = [value]
    for _ in range(_DEEPEST):
        level = [
            inner
            for each in level
            if isinstance(each, dict | list)
            for inner in (each.values() if isinstance(each, dict) else each)
        ]
        if not level:
            break
    else:
        raise UsageError(f"{where} {_TOO_DEEP}")
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise UsageError(f"{where} holds {half!a}, which is half of a character. Complete it, or delete it.") from error
