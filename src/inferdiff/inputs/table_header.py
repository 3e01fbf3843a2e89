"""Find the header of a CSV or TSV file of prompts.

A title may stand above the header, and a row of data may hold a word such as "question". So a row that names a column
of prompts is only a candidate, and where the rows around it leave doubt, the file is refused.
"""

from __future__ import annotations

import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from inferdiff.core.errors import UsageError
from inferdiff.inputs.field_names import COLUMNS, Ranks, best_names, listed, plain_name, quoted

_HEADER_WITHIN = 20
"""The header is among so many first rows."""
_BELOW_A_TITLE = 3
"""A header is at most so many rows below a title that could be taken for it."""
_MOST_COLUMNS = 20_000


class Row(NamedTuple):
    line: int
    """On which it starts."""
    cells: list[str]


FirstRows = Mapping[str, Sequence[Row]]
"""For each separator, the file's first rows that are not blank, as that separator splits them."""


@dataclass(frozen=True)
class Header:
    """A row that holds a name for the column of prompts, with the rows around it."""

    separator: str
    line: int
    cells: list[str]
    column: int
    """The index of the column of prompts."""
    above: Sequence[Row]
    below: list[list[str]]

    @property
    def name(self) -> str:
        return self.cells[self.column]

    @property
    def is_data(self) -> bool:
        """Whether the name is rather a value in a row like those below it."""
        other_cells = [cell for column, cell in enumerate(self.cells) if column != self.column and cell.strip()]
        values = [row[self.column] for row in self.below if len(row) > self.column]
        are_labels = bool(values) and all(len(value.split()) <= 2 for value in values)
        if are_labels:
            if any(map(_is_sentence, other_cells)):
                return True
            if other_cells and self.name in values and not self._heads_numbers:
                return True
            if any(map(_is_number, other_cells)) and not self._says_prompt:
                return True
        follows_an_id = any(map(_is_number, self.cells[: self.column]))
        if follows_an_id:
            return True
        # The table may have one column, and this line be a prompt that holds a comma.
        single_cells = sum(len(row) == 1 for row in self.below)
        return bool(self.above and other_cells) and 2 * single_cells > len(self.below)

    @property
    def is_certain(self) -> bool:
        """Whether the lines above are a title or notes, and cannot be the table's own header and rows."""
        if not self.above:
            return True
        wide_rows = [row.cells for row in self.above if _width(row.cells) > 1]
        if wide_rows and any(_is_number(cell) or _is_sentence(cell) for cell in self.cells):
            return False
        if self._heads_numbers:
            return True
        return self._is_certain_below(wide_rows) if wide_rows else self._is_certain_below_single_cells

    def _is_certain_below(self, wide_rows: list[list[str]]) -> bool:
        """``is_certain``, where these rows above have several cells."""
        width = _width(self.cells)
        is_prose = _is_prose(self.cells)
        if self._says_prompt:
            return self._is_set_off or all(
                _width(row) < width or (_is_prose(row) and not is_prose) for row in wide_rows
            )
        width_of = _width if self._is_set_off else len
        return not is_prose and all(width_of(row) < width for row in wide_rows)

    @property
    def _is_certain_below_single_cells(self) -> bool:
        cell_above = self.above[-1].cells[0]
        if self._is_set_off or cell_above.startswith("#"):
            return True
        is_under_a_column_name = bool(re.fullmatch(r"[a-z_]+", cell_above))
        if _width(self.cells) == 1:
            return self._says_prompt and not is_under_a_column_name
        return self._says_prompt or not (_is_prose(self.cells) or is_under_a_column_name)

    @property
    def _is_set_off(self) -> bool:
        """Whether a blank line, or Excel's ``sep=``, stands right above."""
        previous = self.above[-1]
        return previous.line + 1 < self.line or previous.cells[0].startswith("sep=")

    @property
    def _says_prompt(self) -> bool:
        """Whether the name is "prompt". The other names are common values too."""
        return plain_name(self.name) == "prompt"

    @property
    def _heads_numbers(self) -> bool:
        """Whether one of its cells is a word above a column of numbers, as "id" would be."""
        if len(self.below) < 2:
            return False
        for column, cell in enumerate(self.cells):
            is_word = cell.strip() and not _is_number(cell)
            if is_word and all(len(row) > column and _is_number(row[column]) for row in self.below):
                return True
        return False


def find_header(path: Path, first_rows: FirstRows) -> Header:
    """Raises ``UsageError`` unless one row is certain to be the header."""
    candidates = _candidates(first_rows, COLUMNS[:2])
    possible = [candidate for candidate in candidates if not candidate.is_data]
    if possible:
        if below_a_title := _header_below_a_title(path, first_rows, possible):
            return below_a_title
        if possible[0].is_certain:
            return possible[0]
    with_rarer_names = _candidates(first_rows, COLUMNS[2:])
    if with_rarer_names and not any(_width(candidate.cells) > 1 for candidate in possible):
        first = with_rarer_names[0]
        if first.is_certain and not first.is_data:
            return first
    doubtful = possible or candidates
    raise _no_header(path, first_rows, doubtful[0] if doubtful else None)


def _header_below_a_title(path: Path, first_rows: FirstRows, possible: Sequence[Header]) -> Header | None:
    """The header, if the first candidate is only a title such as "Prompts" or "Prompts, as of today"."""
    title, *later_rows = possible
    if _width(title.cells) != 1 and not _is_prose(title.cells):
        return None
    for later in later_rows:
        is_near = len(later.above) <= len(title.above) + _BELOW_A_TITLE
        if is_near and _width(later.cells) > 1 and later.cells != title.cells:
            if later.is_certain:
                return later
            if not _is_prose(later.cells):
                raise _no_header(path, first_rows, later)
    return None


def _candidates(first_rows: FirstRows, ranks: Ranks) -> list[Header]:
    """The rows that hold one of these names. Each line counts once, under the separator that makes the most cells."""
    by_line: dict[int, Header] = {}
    for separator, rows in first_rows.items():
        for index, (line, cells) in enumerate(rows[:_HEADER_WITHIN]):
            if len(cells) > _MOST_COLUMNS or (line in by_line and len(cells) <= len(by_line[line].cells)):
                continue
            if names := best_names(cells, ranks):
                below = [row.cells for row in rows[index + 1 :] if row.cells != cells]
                by_line[line] = Header(separator, line, cells, cells.index(names[0]), rows[:index], below)
    return [by_line[line] for line in sorted(by_line)]


def _no_header(path: Path, first_rows: FirstRows, doubtful: Header | None) -> UsageError:
    """The refusal of a table. It lists the columns, as the separator splits them that makes the most."""
    typical_rows = [_first_of_median_width(rows) for rows in first_rows.values() if rows]
    line, cells = min(typical_rows, key=lambda row: (-len(row.cells), row))
    message = f"{path} has no column of prompts that is certain." if doubtful else f"{path} has no column of prompts."
    message += f" Line {line} has the columns {listed(cells[:_MOST_COLUMNS])}."
    if doubtful:
        message += f" {quoted(doubtful.name)} on line {doubtful.line} may be a header or a value."
    return UsageError(
        f'{message} Start the file with a header of short names that has "prompt" above the prompts, '
        "or save them as .txt, one on each line."
    )


def _first_of_median_width(rows: Sequence[Row]) -> Row:
    median = statistics.median_high(len(row.cells) for row in rows)
    return next(row for row in rows if len(row.cells) == median)


def _width(cells: list[str]) -> int:
    """The number of cells, without the empty ones that a spreadsheet pads a row with."""
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _is_number(cell: str) -> bool:
    """Whether a cell is a number, a date or a time."""
    return bool(re.fullmatch(r"[-+]?\d[\d.,:/-]*", cell.strip()))


def _is_sentence(cell: str) -> bool:
    words = len(cell.split())
    return words > 4 or (words > 2 and cell.rstrip().endswith(("?", ".", "!")))


def _is_prose(cells: list[str]) -> bool:
    """Whether the separators in a line may be its punctuation."""
    return any(cell.startswith(" ") for cell in cells[1:])
