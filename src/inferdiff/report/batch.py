"""All inputs of a finding's call. A fault of padding or of a shared cache depends on those that came out right too."""

from __future__ import annotations

from typing import Any, NamedTuple

from inferdiff.core.results import Result

_NOUNS = {"prompts": "Prompt", "turns": "Turn", "endings": "Ending"}
_IDS, _CHARACTERS = 24, 240
"""From the end of each input."""


class Row(NamedTuple):
    label: str
    length: int
    ids: str
    text: str | None = None
    wrong: bool = False


def rows(result: Result) -> list[Row]:
    """None for a call with one input. A result that was stored without its request may have the batch as its input."""
    arguments = result.request.get("arguments") or result.input or {}
    name = next((name for name in _NOUNS if _is_a_batch(arguments.get(name))), None)
    if name is None:
        return []
    wrong = result.request.get("row")
    texts = dict(enumerate(result.details.get("batch", ())))
    if name == "prompts" and wrong is not None and "prompt" in result.details:
        texts[wrong] = result.details["prompt"]
    found = [
        Row(f"{_NOUNS[name]} {at + 1}", len(ids), _last(ids), _end(texts.get(at)), at == wrong)
        for at, ids in enumerate(arguments[name])
    ]
    shared = arguments.get("shared")
    return [Row("Shared start", len(shared), _last(shared)), *found] if isinstance(shared, list) else found


def _is_a_batch(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 1 and all(isinstance(each, list) for each in value)


def _last(ids: list[int]) -> str:
    return "\u2026 " * (len(ids) > _IDS) + " ".join(map(str, ids[-_IDS:]))


def _end(text: str | None) -> str | None:
    return f"\u2026{text[-_CHARACTERS:]}" if text and len(text) > _CHARACTERS else text
