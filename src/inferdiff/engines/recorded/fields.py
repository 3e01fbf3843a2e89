"""The fields of one recorded sequence, with messages that name the one that is wrong."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from inferdiff.core.errors import UsageError
from inferdiff.core.words import quoted

Fields = Mapping[str, Any]


@dataclass(frozen=True)
class Column:
    """A list with one value for each token."""

    name: str
    values: list[Any]


class Entry:
    """The fields of one sequence. It remembers which were read, so that a result can name the others."""

    def __init__(self, where: str, fields: Fields) -> None:
        self.where = where
        self._fields = fields
        self._read: set[str] = set()

    def has(self, name: str) -> bool:
        return self._fields.get(name) is not None

    def get(self, name: str) -> Any:
        self._read.add(name)
        return plain(self._fields.get(name))

    def first(self, names: Sequence[str]) -> str:
        """The first of these fields that is set, or else the first that is null."""
        present = [name for name in names if self.has(name)] or [name for name in names if name in self._fields]
        if present:
            return present[0]
        own = ", ".join([*map(str, self._fields)][:20]) or "none"
        raise UsageError(f"{self.where} has none of {', '.join(names)}. Its fields are {own}.")

    def ids(self, name: str) -> Column:
        return self.as_ids(name, self.get(name))

    def as_ids(self, name: str, values: Any) -> Column:
        if not isinstance(values, list) or any(isinstance(value, list) for value in values):
            raise self.error(f"{name} is no flat list of token ids. Write each sequence on a line of its own")
        for value in values:
            if not is_an_id(value):
                raise self.error(f"{name} holds {shown(value)}, which is no token id")
        return Column(name, [*map(int, values)])

    def as_long(self, name: str, values: Any, other: Column) -> Column:
        """``values`` as a column, if it is a list that is as long as ``other``."""
        if not isinstance(values, list) or len(values) != len(other.values):
            has = f"has {len(values):,} entries" if isinstance(values, list) else "is no list"
            raise self.error(f"{name} {has}, and {other.name} has {len(other.values):,}")
        return Column(name, values)

    def mask(self, name: str, other: Column) -> list[bool]:
        values = self.as_long(name, self.get(name), other).values
        for value in values:
            if value not in (0, 1):
                raise self.error(f"{name} holds {shown(value)}, and a mask holds only 0 and 1")
        return [*map(bool, values)]

    def unread_scores(self) -> list[str]:
        """The fields that seem to hold log-probabilities, and that nothing has asked for."""
        unread = (str(name) for name in self._fields if name not in self._read and self.has(name))
        return [name for name in unread if re.search("log_?p", name)]

    def error(self, what: str) -> UsageError:
        return UsageError(f"{self.where}: {what}.")


def plain(value: Any) -> Any:
    """A tensor or a tuple as a list, and a list of tensors as a list of lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple) and value and hasattr(value[0], "tolist"):
        return [plain(item) for item in value]
    return list(value) if isinstance(value, tuple) else value


def is_an_id(value: Any) -> bool:
    """Whether it is a token id. A table with gaps, or a tensor of floats, writes the id 7 as 7.0."""
    return type(value) in (int, float) and 0 <= value < 1 << 31 and value == int(value)


def shown(value: Any) -> str:
    if isinstance(value, str):
        return f"the text {quoted(value)}"
    return "null" if value is None else f"{value!r:.60}"
