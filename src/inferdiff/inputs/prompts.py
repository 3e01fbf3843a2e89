"""Read a prompt file: the packaged one or a user's."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inferdiff.core.errors import UsageError
from inferdiff.core.prompt import ChatPrompt, Message, TextPrompt, Tools
from inferdiff.core.words import plural
from inferdiff.inputs.field_names import COLUMNS, KEYS, Ranks, listed
from inferdiff.inputs.parquet import parquet_rows
from inferdiff.inputs.prompt_documents import json_document, lines_of, yaml_document
from inferdiff.inputs.prompt_entries import Reading, read_entry
from inferdiff.inputs.prompt_tables import header_of, starts_with_a_header, table_rows
from inferdiff.resources import FIXTURES
from inferdiff.text_files import read_text

PACKAGED = FIXTURES / "prompts.jsonl"
_MOST_BYTES = 20_000_000
_MOST_PROMPTS = 10_000
_REQUEST_SETTING = re.compile(
    "temperature|top_|min_p|tokens|stop|seed|penalty|logit|format|tool|image|audio|template|system"
)
"""Unused fields of such a name would change a reply. They are listed first, so that no others can hide them."""


@dataclass(frozen=True)
class PromptEntry:
    """A prompt of the user's or a packaged one, together with the place that it comes from."""

    prompt: TextPrompt | ChatPrompt
    where: str
    """Its place, as in "prompts.csv, line 3". A message about the prompt starts with it."""

    @classmethod
    def of(cls, content: str | list[Message], where: str, tools: Tools | None = None) -> PromptEntry:
        """The entry for a text or a list of messages, as files and callers give them."""
        prompt = TextPrompt(content) if isinstance(content, str) else ChatPrompt(content, tools)
        return cls(prompt, where)

    @property
    def content(self) -> str | list[Message]:
        """The text or the messages as plain data, which is how a tokenizer takes them and a golden stores them."""
        return self.prompt.messages if isinstance(self.prompt, ChatPrompt) else self.prompt.plain()

    @property
    def tools(self) -> Tools | None:
        return self.prompt.tools if isinstance(self.prompt, ChatPrompt) else None


@dataclass(frozen=True)
class PromptFile:
    prompts: list[PromptEntry]
    note: str
    """Sentences on what was read, and what was not."""


def read_prompts(path: Path) -> list[PromptEntry]:
    return read_prompt_file(path).prompts


def read_prompt_file(path: Path) -> PromptFile:
    """Reads a file in the format that its suffix names. Any other file has one prompt on each line, or is a table."""
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise UsageError(f"{path} is a spreadsheet. Save it as CSV in UTF-8.")
    if suffix in (".parquet", ".pq"):
        rows = parquet_rows(path, "prompt file", _MOST_BYTES)
        return _prompt_file(path, _read_entries(path, rows, KEYS, {}), "column")
    text = read_text(path, "prompt file", _MOST_BYTES)
    if suffix in (".json", ".jsonl", ".ndjson"):
        entries, shared = json_document(path, text)
        return _prompt_file(path, _read_entries(path, entries, KEYS, shared), "field")
    if suffix in (".yaml", ".yml"):
        entries, shared = yaml_document(path, text, _MOST_BYTES)
        return _prompt_file(path, _read_entries(path, entries, KEYS, shared), "field")
    remarks = []
    if suffix in (".csv", ".tsv", ".tab") or starts_with_a_header(text):
        header = header_of(path, text)
        if header and header.above:
            remarks.append(f"The header is on line {header.line}, and what stands above it is not read.")
        rows = table_rows(path, text, header) if header else iter(())
        return _prompt_file(path, _read_entries(path, rows, COLUMNS, {}), "column", remarks)
    if re.match(r'[\s\[]*\{\s*"', text):
        remarks.append("Each line is read as plain text. To have it read as JSON, end the file's name in .jsonl.")
    return _prompt_file(path, _read_entries(path, lines_of(path, text), KEYS, {}), "line", remarks)


def _read_entries(
    path: Path, entries: Iterable[tuple[str, Any]], ranks: Ranks, shared: dict[str, Any]
) -> list[Reading]:
    """Reads each entry, which comes with its place. ``shared`` holds the fields that apply to all."""
    entries = list(itertools.islice(entries, _MOST_PROMPTS + 1))
    if len(entries) > _MOST_PROMPTS:
        raise UsageError(f"{path} holds too many prompts: a run takes up to {_MOST_PROMPTS:,}. Split it.")
    if not entries:
        raise UsageError(f"{path} holds no prompts.")
    readings = []
    repeated_bytes = 0
    for where, entry in entries:
        reading = read_entry(entry, where, ranks, shared)
        readings.append(reading)
        repeated_bytes += sum(len(str(shared[name])) for name in reading.used if name in shared)
        if repeated_bytes > _MOST_BYTES:
            raise UsageError(
                f"{path} comes to more than the {_MOST_BYTES // 10**6} MB that a prompt file may have, "
                "once each prompt has the fields that they share. Split it."
            )
    return readings


def _prompt_file(path: Path, readings: list[Reading], noun: str, remarks: Sequence[str] = ()) -> PromptFile:
    """The prompts with their note. ``noun`` is what the file's format calls a field."""
    source = ", one on each line" if noun == "line" else ""
    if used := dict.fromkeys(name for reading in readings for name in reading.used):
        source = f", from the {noun}s {listed(used)}" if len(used) > 1 else f", from the {noun} {listed(used)}"
    note = [f"Read {plural(len(readings), 'prompt')} of {path.name}{source}.", *remarks]
    if chats := sum(not isinstance(reading.content, str) for reading in readings):
        note.append(f"That includes {plural(chats, 'conversation')}.")
    if answers := sum(reading.answer_left_out for reading in readings):
        note.append(f"The last answer of {plural(answers, 'conversation')} is left for the model to give.")
    if unused := dict.fromkeys(name for reading in readings for name in reading.unused):
        names = listed(sorted(unused, key=lambda name: not _REQUEST_SETTING.search(name.casefold())))
        note.append(f"The {noun}s {names} are not used." if len(unused) > 1 else f"The {noun} {names} is not used.")
    if parts := dict.fromkeys(kind for reading in readings for kind in reading.parts_left_out):
        note.append(f"Only text is read, so the parts of type {listed(parts)} are left out.")
    prompts = [PromptEntry.of(reading.content, reading.where, reading.tools) for reading in readings]
    return PromptFile(prompts, " ".join(note))
