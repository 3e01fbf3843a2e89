"""All inputs of a finding's call. A fault of padding or of a shared cache depends on those that came out right too."""

from __future__ import annotations

from typing import Any, NamedTuple

from inferdiff.core.results import Result

_NOUNS = {"prompts": "Prompt", "turns": "Turn", "endings": "Ending"}
_IDS = 24
"""How many ids are shown, from the end of each input."""
_CHARACTERS = 240
"""How many characters are shown, from the end of each input."""


class Row(NamedTuple):
    label: str
    length: int
    ids: str
    text: str | None = None
    wrong: bool = False


def rows(result: Result) -> list[Row]:
    """A row for each input of a finding's call, or no rows if it has only one.

    A result that was stored without its request may have the batch as its input.
    """
    arguments = result.request.get("arguments") or result.input or {}
    batch_names = [name for name in _NOUNS if _is_a_batch(arguments.get(name))]
    if not batch_names:
        return []
    name = batch_names[0]
    wrong = result.request.get("row")
    texts = dict(enumerate(result.details.get("batch", ())))
    if name == "prompts" and wrong is not None and "prompt" in result.details:
        texts[wrong] = result.details["prompt"]
    table = []
    shared = arguments.get("shared")
    if isinstance(shared, list):
        table.append(Row("Shared start", len(shared), _last_ids(shared)))
    for index, ids in enumerate(arguments[name]):
        label = f"{_NOUNS[name]} {index + 1}"
        table.append(Row(label, len(ids), _last_ids(ids), _last_characters(texts.get(index)), index == wrong))
    return table


def _is_a_batch(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 1 and all(isinstance(row, list) for row in value)


def _last_ids(ids: list[int]) -> str:
    shown = " ".join(map(str, ids[-_IDS:]))
    return f"\u2026 {shown}" if len(ids) > _IDS else shown


def _last_characters(text: str | None) -> str | None:
    return f"\u2026{text[-_CHARACTERS:]}" if text and len(text) > _CHARACTERS else text
