"""The column of prompts in a CSV or TSV file."""

from __future__ import annotations

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from inferdiff.core.errors import UsageError

PROMPT_NAMES = ("prompt", "text", "input", "question", "instruction")
"""The first wins over the others."""

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_HEADER_WITHIN = 20


def plain_name(name: str) -> str:
    """A header or key without case, padding, punctuation or a plural."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold()).removesuffix("s")


def prompt_field(names: list[str], where: str) -> int | None:
    plain = [plain_name(name) for name in names]
    wanted = PROMPT_NAMES[:1] if PROMPT_NAMES[0] in plain else PROMPT_NAMES
    found = [index for index, name in enumerate(plain) if name in wanted]
    if len(found) > 1:
        both = " and ".join(repr(names[index]) for index in found[:2])
        raise UsageError(f'{where} has both {both}. Name one of them, and only one, "prompt".')
    return found[0] if found else None


def table_prompts(path: Path, text: str) -> Iterator[tuple[str, str]]:
    """Each prompt and its place. Rows above the header, such as a title, are passed over."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    separator, start, header, column = _header(path, text)
    if text.lstrip().startswith("```"):
        raise UsageError(f"{path} is wrapped in a Markdown fence. Delete the lines with ```.")
    spaced = len(header) > 1 and all(re.fullmatch(r" .*\S", name) for name in header[1:])  # as in "id, prompt"
    for line, row in _rows(path, text, separator, strict=True, skipinitialspace=spaced):
        where = f"{path}, line {line}"
        if line <= start or (row == header and len(row) > 1) or not any(map(str.strip, row)):
            continue
        if any(row[len(header) :]) or len(row) <= column:
            advice = f"Put a prompt that holds {separator!r} or a line break in double quotes."
            raise UsageError(f"{where} has {len(row)} cells, and the header has {len(header)}. {advice}")
        if not row[column]:
            raise UsageError(f"{where} has nothing in the column {header[column]!r}. Fill it, or delete the row.")
        yield row[column], where


def _header(path: Path, text: str) -> tuple[str, int, list[str], int]:
    """The separator, and the header's line, cells and column of prompts."""
    found = []
    for separator in _SEPARATORS:
        for line, row in itertools.islice(_rows(path, text, separator, strict=False), _HEADER_WITHIN):
            if (column := prompt_field(row, f"{path}, line {line}")) is not None:
                found.append((separator, line, row, column))
    if not found:
        raise UsageError(
            f'{path} has no column of prompts. Head one with "prompt", or save the prompts as .txt, one on each line.'
        )
    # A title may read "Prompts", so a row of several names goes before a row of one.
    first = min(found, key=lambda each: (each[1], -len(each[2])))
    named = [each for each in found if sum(map(bool, each[2])) > 1 and each[1] <= first[1] + 3]
    separator, line, row, column = min(named, key=lambda each: (each[1], -len(each[2]))) if named else first
    return separator if len(row) > 1 else _NO_SEPARATOR, line, row, column


def _rows(path: Path, text: str, separator: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(io.StringIO(text, newline=""), delimiter=separator, **dialect), 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        advice = 'A cell that starts with a quote must end with one, and a quote inside it is written "".'
        raise UsageError(f"{path}, line {line} is not a valid row ({error}). {advice}") from error
