"""Read the rows of a CSV or TSV file of prompts.

Python's ``csv`` splits them, and not pandas, because each message names the line at fault. pandas names no line for a
quote that is left open, and its default parser drops the quotes of a cell such as ``"To be" or not`` without a word.
"""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from inferdiff.core.errors import UsageError
from inferdiff.inputs.field_names import COLUMNS, best_names, listed, plain_name, quoted
from inferdiff.inputs.json_values import messages_in
from inferdiff.inputs.table_header import Header, Row, find_header

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
"""For a table of one column, whose prompts may hold any of the separators."""
_FIRST_ROWS = 60
"""How many rows the search for the header sees."""
_COLUMN_NAME = re.compile(r"[\w#][\w.()-]*( [\w.()-]+){0,2}")
"""What could head a column: up to three words, without the punctuation of a sentence."""


def header_of(path: Path, text: str) -> Header | None:
    """The table's header and separator, or None if all cells are blank."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    if text.lstrip().startswith("```"):
        raise UsageError(f"{path} is wrapped in a Markdown fence. Delete the lines with ```.")
    first_rows = {
        separator: list(itertools.islice(_rows(path, text, separator, strict=False), _FIRST_ROWS))
        for separator in _SEPARATORS
    }
    return find_header(path, first_rows) if all(first_rows.values()) else None


def starts_with_a_header(text: str) -> bool:
    """Whether a text is a table whatever its suffix, as is the "Unicode Text" that Excel saves as .txt."""
    line = re.split(r"[\r\n]", text.lstrip("\r\n"), maxsplit=1)[0]
    for separator in _SEPARATORS:
        cells = [cell.strip('"') for cell in line.split(separator)]
        are_names = len(cells) > 1 and all(_COLUMN_NAME.fullmatch(cell) for cell in cells if cell)
        if are_names and best_names(cells, COLUMNS if separator == "\t" else COLUMNS[:1]):
            return True
    return False


def table_rows(path: Path, text: str, header: Header) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the place and the fields of each row below the header."""
    names = header.cells
    separator = header.separator if len(names) > 1 else _NO_SEPARATOR
    prompt_columns = best_names(names, COLUMNS)
    plain_columns = sorted(map(plain_name, prompt_columns))
    is_alpaca = plain_columns in (["input", "instruction"], ["input", "instruction", "text"])
    if len(prompt_columns) > 1 and not is_alpaca:
        raise UsageError(
            f"{path}, line {header.line} has both {quoted(prompt_columns[0])} and {quoted(prompt_columns[1])}, "
            f'among the columns {listed(names)}. Name one of them, and only one, "prompt".'
        )
    is_spaced = len(names) > 1 and all(re.fullmatch(r" .*\S", name) for name in names[1:])  # as in "id, prompt"
    for line, cells in _rows(path, text, separator, strict=True, skipinitialspace=is_spaced):
        repeats_the_header = cells == names and len(cells) > 1
        if line <= header.line or repeats_the_header:
            continue
        where = f"{path}, line {line}"
        if any(cells[len(names) :]) or len(cells) <= header.column:
            advice = f"Put a prompt that holds {separator!r} or a line break in double quotes."
            raise UsageError(f"{where} has {len(cells)} cells, and the header has {len(names)}. {advice}")
        if not cells[header.column] and not is_alpaca:
            raise UsageError(f"{where} has nothing in the column {quoted(header.name)}. Fill it, or delete the row.")
        if separator == "\t" and _may_be_several_rows(cells, len(names)):
            raise UsageError(
                f"{where} opens a quote that a later line closes, and each of these lines also looks like a row. "
                "Save the file as CSV or JSON Lines, where quotes have one meaning."
            )
        fields: dict[str, Any] = {name.strip(): "" for name in prompt_columns}
        fields |= {name.strip(): cell for name, cell in zip(names, cells, strict=False) if cell and name.strip()}
        if messages := messages_in(cells[header.column], where):
            fields[header.name.strip()] = messages
        yield where, fields


def _may_be_several_rows(cells: list[str], width: int) -> bool:
    """Whether each line of a row of a TSV file could be a whole row.

    Some writers of TSV quote a cell with a line break, and for others a quote is only a character.
    """
    rows = [line.split("\t") for line in re.split(r"[\r\n]+", "\t".join(cells))]
    return len(rows) > 1 and all(len(row) == width and row[0] for row in rows)


def _rows(path: Path, text: str, separator: str, **dialect: Any) -> Iterator[Row]:
    """Yields the rows that are not blank."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, **dialect)
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        advice = 'A cell that starts with a quote must end with one, and a quote inside it is written "".'
        raise UsageError(f"{path}, line {line} is not a valid row ({error}). {advice}") from error
