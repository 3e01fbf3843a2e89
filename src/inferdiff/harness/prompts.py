"""Read a prompt file: the packaged one or a user's."""

from __future__ import annotations

import codecs
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inferdiff.errors import UsageError
from inferdiff.resources import FIXTURES

PACKAGED = FIXTURES / "prompts.jsonl"
_FORMS = 'a string, {"prompt": "..."} or {"messages": [{"role": "...", "content": "..."}]}'


@dataclass(frozen=True)
class Prompt:
    content: str | list[dict[str, str]]
    where: str
    """Its place in the file, for messages."""


def read_prompts(path: Path) -> list[Prompt]:
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv", ".xlsx", ".xls", ".ods"):
        raise UsageError(f"{path} is a table. Save the prompts as text, one on each line, or as JSONL.")
    text = read_text(path)
    lines = [(f"{path}, line {n}", line) for n, line in enumerate(re.split(r"\r\n|\r|\n", text), 1) if line.strip()]
    if suffix in (".json", ".jsonl", ".ndjson"):
        prompts = _json_prompts(path, text, lines)
    else:
        prompts = [Prompt(line, where) for where, line in lines]
    if not prompts:
        raise UsageError(f"{path} holds no prompts.")
    return prompts


def read_text(path: Path, what: str = "prompt file") -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read the {what} {path}: {error.strerror}.") from error
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line} is not UTF-8 text. Save the file as UTF-8.") from error
    if "\0" in text:
        raise UsageError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save the file as UTF-8.")
    return text


def _json_prompts(path: Path, text: str, lines: list[tuple[str, str]]) -> list[Prompt]:
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if lines and error.msg != "Extra data":
            raise UsageError(f"{path}, line {error.lineno} is not JSON: {error.msg}.") from error
    else:
        entries = whole if isinstance(whole, list) else [whole]
        return [_prompt(entry, f"{path}, entry {number}") for number, entry in enumerate(entries, 1)]
    prompts = []
    for where, line in lines:
        try:
            prompts.append(_prompt(json.loads(line), where))
        except json.JSONDecodeError as error:
            raise UsageError(f"{where} is not JSON: {error.msg}.") from error
    return prompts


def _prompt(entry: Any, where: str) -> Prompt:
    if isinstance(entry, dict) and {"prompt", "messages"} <= entry.keys():
        raise UsageError(f'{where} has both "prompt" and "messages". Keep one.')
    content = entry.get("prompt", entry.get("messages")) if isinstance(entry, dict) else entry
    is_chat = isinstance(content, list) and all(
        isinstance(turn, dict) and isinstance(turn.get("role"), str) and isinstance(turn.get("content"), str)
        for turn in content
    )
    if not isinstance(content, str) and not is_chat:
        raise UsageError(f"{where} is not a prompt. Each entry is {_FORMS}.")
    if not content:
        raise UsageError(f"{where} is an empty prompt.")
    return Prompt(content, where)
