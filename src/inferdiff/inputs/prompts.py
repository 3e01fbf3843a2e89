"""Read a prompt file: the packaged one or a user's."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inferdiff.core.errors import UsageError
from inferdiff.core.prompt import ChatPrompt, Message, TextPrompt, Tools
from inferdiff.core.words import plural
from inferdiff.inputs.field_names import COLUMNS, KEYS, Ranks, listed
from inferdiff.inputs.prompt_documents import json_document, lines_of, yaml_document
from inferdiff.inputs.prompt_entries import Entry, read_entry
from inferdiff.inputs.prompt_tables import header_of, parquet_rows, starts_with_a_header, table_rows
from inferdiff.resources import FIXTURES
from inferdiff.text_files import read_text

PACKAGED = FIXTURES / "prompts.jsonl"
_MOST_BYTES, _MOST_PROMPTS = 20_000_000, 10_000
_OF_A_REQUEST = re.compile(
    "temperature|top_|min_p|tokens|stop|seed|penalty|logit|format|tool|image|audio|template|system"
)
"""The unused fields that are listed first, so that no number of others can hide them."""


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
    suffix, remarks = path.suffix.lower(), list[str]()
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise UsageError(f"{path} is a spreadsheet. Save it as CSV in UTF-8.")
    if suffix in (".parquet", ".pq"):
        rows = parquet_rows(path, "prompt file", _MOST_BYTES)
        return _file(path, _entries(path, rows, KEYS, {}), "column", remarks)
    text = read_text(path, "prompt file", _MOST_BYTES)
    if suffix in (".json", ".jsonl", ".ndjson"):
        values, shared = json_document(path, text)
        return _file(path, _entries(path, values, KEYS, shared), "field", remarks)
    if suffix in (".yaml", ".yml"):
        values, shared = yaml_document(path, text, _MOST_BYTES)
        return _file(path, _entries(path, values, KEYS, shared), "field", remarks)
    if suffix in (".csv", ".tsv", ".tab") or starts_with_a_header(text):
        header = header_of(path, text)
        if header and header.above:
            remarks.append(f"The header is on line {header.line}, and what stands above it is not read.")
        rows = table_rows(path, text, header) if header else iter(())
        return _file(path, _entries(path, rows, COLUMNS, {}), "column", remarks)
    if re.match(r'[\s\[]*\{\s*"', text):
        remarks.append("Each line is read as plain text. To have it read as JSON, end the file's name in .jsonl.")
    return _file(path, _entries(path, lines_of(path, text), KEYS, {}), "line", remarks)


def _entries(path: Path, values: Iterable[tuple[str, Any]], ranks: Ranks, shared: dict[str, Any]) -> list[Entry]:
    first = list(itertools.islice(values, _MOST_PROMPTS + 1))
    if len(first) > _MOST_PROMPTS:
        raise UsageError(f"{path} holds too many prompts: a run takes up to {_MOST_PROMPTS:,}. Split it.")
    if not first:
        raise UsageError(f"{path} holds no prompts.")
    entries, repeated = [], 0
    for where, value in first:
        entries.append(entry := read_entry(value, where, ranks, shared))
        repeated += sum(len(str(shared[name])) for name in entry.used if name in shared)
        if repeated > _MOST_BYTES:
            raise UsageError(
                f"{path} comes to more than the {_MOST_BYTES // 10**6} MB that a prompt file may have, "
                "once each prompt has the fields that they share. Split it."
            )
    return entries


def _file(path: Path, entries: list[Entry], noun: str, remarks: list[str]) -> PromptFile:
    """``noun`` is what the file's format calls a field."""
    used = dict.fromkeys(name for entry in entries for name in entry.used)
    source = (
        f", from the {noun}{'s' * (len(used) > 1)} {listed(used)}" if used else ", one on each line" * (noun == "line")
    )
    note = [f"Read {plural(len(entries), 'prompt')} of {path.name}{source}.", *remarks]
    if chats := sum(not isinstance(entry.content, str) for entry in entries):
        note.append(f"That includes {plural(chats, 'conversation')}.")
    if answers := sum(entry.answer_left_out for entry in entries):
        note.append(f"The last answer of {plural(answers, 'conversation')} is left for the model to give.")
    if unused := dict.fromkeys(name for entry in entries for name in entry.unused):
        ordered = sorted(unused, key=lambda name: not _OF_A_REQUEST.search(name.casefold()))
        note.append(
            f"The {noun}{'s' * (len(unused) > 1)} {listed(ordered)} {'are' if len(unused) > 1 else 'is'} not used."
        )
    if parts := dict.fromkeys(kind for entry in entries for kind in entry.parts_left_out):
        note.append(f"Only text is read, so the parts of type {listed(parts)} are left out.")
    return PromptFile([PromptEntry.of(entry.content, entry.where, entry.tools) for entry in entries], " ".join(note))
