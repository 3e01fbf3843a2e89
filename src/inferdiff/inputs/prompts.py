"""Read a prompt file: the packaged one or a user's."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inferdiff.core.errors import UsageError
from inferdiff.inputs.prompt_tables import plain_name, prompt_field, table_prompts
from inferdiff.resources import FIXTURES
from inferdiff.text_files import read_text

PACKAGED = FIXTURES / "prompts.jsonl"
_MOST_BYTES, _MOST_PROMPTS = 20_000_000, 10_000
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_FORMS = 'a string, {"prompt": "..."} or {"messages": [{"role": "...", "content": "..."}]}'


@dataclass(frozen=True)
class Prompt:
    content: str | list[dict[str, str]]
    where: str
    """Its place in the file, for messages."""


def read_prompts(path: Path) -> list[Prompt]:
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise UsageError(f"{path} is a spreadsheet. Save it as CSV in UTF-8.")
    text = read_text(path, "prompt file", _MOST_BYTES)
    lines = [(f"{path}, line {n}", line) for n, line in enumerate(re.split(r"\r\n|\r|\n", text), 1) if line.strip()]
    if suffix in (".json", ".jsonl", ".ndjson"):
        prompts = _json_prompts(path, text, lines)
    elif suffix in (".csv", ".tsv", ".tab") and lines:
        prompts = [Prompt(*each) for each in table_prompts(path, text)]
    else:
        prompts = [Prompt(line, where) for where, line in lines]
    if len(prompts) > _MOST_PROMPTS:
        raise UsageError(f"{path} holds {len(prompts):,} prompts, and a run takes up to {_MOST_PROMPTS:,}. Split it.")
    if not prompts:
        raise UsageError(f"{path} holds no prompts.")
    return prompts


def _json_prompts(path: Path, text: str, lines: list[tuple[str, str]]) -> list[Prompt]:
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if lines and error.msg != "Extra data":
            raise UsageError(f"{path}, line {error.lineno} is not JSON: {error.msg}.") from error
    else:
        if isinstance(whole, dict) and isinstance(whole.get("prompts"), list):
            whole = whole["prompts"]
        if isinstance(whole, list) and whole and all(isinstance(each, dict) and "role" in each for each in whole):
            whole = [whole]  # one conversation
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
    content = entry
    if isinstance(entry, dict):
        names = [name for name in entry if plain_name(name) in ("prompt", "message")]
        if len(names) > 1:
            raise UsageError(f'{where} has both "{names[0]}" and "{names[1]}". Keep one.')
        if not names and (field := prompt_field(list(entry), where)) is not None:
            names = [list(entry)[field]]
        content = entry[names[0]] if names else None
    is_chat = isinstance(content, list) and all(
        isinstance(turn, dict) and isinstance(turn.get("role"), str) and isinstance(turn.get("content"), str)
        for turn in content
    )
    if not isinstance(content, str) and not is_chat:
        raise UsageError(f"{where} is not a prompt. Each entry is {_FORMS}.")
    if not content:
        raise UsageError(f"{where} is an empty prompt.")
    if not isinstance(content, str):  # a chat template would take "User" for another role than "user"
        content = [turn | {"role": _ROLES.get(plain_name(turn["role"]), turn["role"])} for turn in content]
    return Prompt(content, where)
