"""The entries of a JSON or YAML prompt file, each with its place."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from inferdiff.core.errors import UsageError, first_line
from inferdiff.inputs.conversations import is_message
from inferdiff.inputs.field_names import KEYS, best_names, listed, plain_name
from inferdiff.inputs.json_values import parsed, why_not_json

_MOST_SHARED = 100
_LIST_KEYS = ("data", "example", "item", "row", "record", "request")
"""The plain names, beside "prompts", of a key that may hold the list of entries."""

Document = tuple[Iterable[tuple[str, Any]], dict[str, Any]]
"""The entries, and the fields that stand beside the list of them."""


def lines_of(path: Path, text: str) -> Iterator[tuple[str, str]]:
    """The place and the text of each line that is not blank."""
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return ((f"{path}, line {number}", line) for number, line in enumerate(lines, 1) if line.strip())


def json_document(path: Path, text: str) -> Document:
    """Reads one JSON value, or else JSON Lines."""
    try:
        whole = parsed(text, str(path))
    except json.JSONDecodeError as error:
        if text.strip() and error.msg != "Extra data":
            raise UsageError(f"{path}, line {error.lineno} is not JSON: {why_not_json(error)}.") from error
        return ((where, _json_line(line, where)) for where, line in lines_of(path, text)), {}
    return _document(path, whole)


def yaml_document(path: Path, text: str, most_bytes: int) -> Document:
    """Reads YAML as the JSON that it stands for. An alias can multiply the size, so ``most_bytes`` limits that."""
    parts = []
    size = 0
    try:
        documents = [document for document in yaml.safe_load_all(text) if document is not None]
        for part in json.JSONEncoder(default=str).iterencode(documents[0] if len(documents) == 1 else documents):
            parts.append(part)
            size += len(part)
            if size > most_bytes:
                raise UsageError(f"{path} unpacks to more than {most_bytes // 10**6} MB. Split it.")
    except yaml.MarkedYAMLError as error:
        where = f"{path}, line {error.problem_mark.line + 1}" if error.problem_mark else path
        raise UsageError(f"{where} is not YAML: {error.problem}. Put a prompt with punctuation in quotes.") from error
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"Cannot read {path} as YAML ({first_line(error)}).") from error
    return _document(path, parsed("".join(parts), str(path)))


def _document(path: Path, whole: Any) -> Document:
    shared = {}
    if isinstance(whole, dict):
        if rows := _rows_of_a_frame(path, whole):
            whole = rows
        elif key := _key_of_entries(whole):
            shared = whole
            whole = shared.pop(key)
    if len(shared) > _MOST_SHARED:
        raise UsageError(f"{path} has more than {_MOST_SHARED} fields beside its prompts. Keep only the list.")
    if not isinstance(whole, list) or (whole and all(map(is_message, whole))):
        whole = [whole]  # one entry, or one conversation
    return ((f"{path}, entry {number}", entry) for number, entry in enumerate(whole, 1)), shared


def _rows_of_a_frame(path: Path, whole: dict[str, Any]) -> list[Any] | None:
    """The rows of a table that pandas or datasets has saved: split, by its index, or by its columns."""
    names = whole.get("columns")
    data = whole.get("data")
    if isinstance(names, list) and isinstance(data, list) and _are_lists_of(len(names), data):
        names = [str(name) for name in names]
        if len(set(names)) < len(names):
            raise UsageError(f"{path} has two columns of one name, among {listed(names)}. Rename one.")
        return [dict(zip(names, row, strict=True)) for row in data]
    members = list(whole.values())
    are_objects = all(isinstance(member, dict) for member in members)
    prompt_keys = best_names(whole, KEYS)
    if not prompt_keys:
        return members if are_objects and all(best_names(row, KEYS) for row in members) else None
    cells = whole[prompt_keys[0]]
    if are_objects and not is_message(cells) and all(column.keys() == cells.keys() for column in members):
        return _rows_of_columns(whole, list(cells))
    is_a_column = isinstance(cells, list) and not any(isinstance(cell, dict) for cell in cells)
    if is_a_column and prompt_keys[0] != "prompts" and _are_lists_of(len(cells), members):
        return _rows_of_columns(whole, list(range(len(cells))))
    return None


def _rows_of_columns(columns: dict[str, Any], index: list[Any]) -> list[Any]:
    """The rows of a table whose columns are lists, or objects with the keys in ``index``."""
    return [{name: cells[key] for name, cells in columns.items()} for key in index]


def _are_lists_of(length: int, values: list[Any]) -> bool:
    return all(isinstance(value, list) and len(value) == length for value in values)


def _key_of_entries(whole: dict[str, Any]) -> str | None:
    """The key that holds the list of entries, if one alone does."""
    keys_of_lists = [key for key, member in whole.items() if isinstance(member, list)]
    if "prompts" in keys_of_lists:
        return "prompts"
    is_one_entry = bool(best_names(whole, KEYS))
    wanted = () if is_one_entry else _LIST_KEYS
    keys = [key for key in keys_of_lists if plain_name(key) in wanted or key.casefold() == "prompts"]
    return keys[0] if len(keys) == 1 else None


def _json_line(line: str, where: str) -> Any:
    try:
        return parsed(line, where)
    except json.JSONDecodeError as error:
        raise UsageError(f"{where} is not JSON: {why_not_json(error)}.") from error
