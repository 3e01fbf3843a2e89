"""Read the JSON files that describe a model, which may be damaged in any way."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from inferdiff.core.errors import UsageError, first_line

_MOST_DIGITS, _MOST_LEVELS = 100, 50


def parse_object(text: str) -> dict[str, Any]:
    """Raises ``ValueError``, also for what parses and would break the code that copies it or computes with it."""
    too_deep = ValueError(f"it is nested more than {_MOST_LEVELS} levels deep")
    try:
        found = json.loads(text, parse_int=_integer)
    except RecursionError:
        raise too_deep from None
    if not isinstance(found, dict):
        raise ValueError("it holds no JSON object")
    level: list[Any] = [found]
    for _ in range(_MOST_LEVELS):
        inner = (each for outer in level for each in (outer.values() if isinstance(outer, dict) else outer))
        level = [each for each in inner if isinstance(each, dict | list)]
    if level:
        raise too_deep
    return found


def read_config(path: Path, owner: str = "") -> dict[str, Any]:
    """It is empty if there is no such file. As in transformers, a byte-order mark is damage."""
    if not (path.exists() or path.is_symlink()):
        return {}
    try:
        return parse_object(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read the {path.name} of {owner or path.parent} ({first_line(error)}).") from error


def _integer(digits: str) -> int:
    if len(digits) > _MOST_DIGITS:
        raise ValueError(f"it holds an integer of {len(digits):,} digits")
    return int(digits)
