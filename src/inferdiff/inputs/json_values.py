"""JSON from a prompt file, within the limits of what can be rendered and stored."""

from __future__ import annotations

import json
from typing import Any

from inferdiff.core.documents import BeyondLimits, parse
from inferdiff.core.errors import UsageError


def parsed(text: str, where: str) -> Any:
    """Bad syntax stays a ``JSONDecodeError``, since the caller knows whether the text had to be JSON."""
    try:
        return parse(text)
    except BeyondLimits as error:
        raise UsageError(f"{where} {error}.") from error


def unpacked(value: Any, where: str) -> Any:
    """The value that a string holds as JSON, or else the value itself."""
    try:
        return parsed(value, where) if isinstance(value, str) else value
    except json.JSONDecodeError:
        return value


def require_storable(value: Any, where: str) -> None:
    """A prompt goes to tokenizers, workers and stored results, which take only Unicode."""
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise UsageError(f"{where} holds {half!a}, which is half of a character. Complete it, or delete it.") from error
