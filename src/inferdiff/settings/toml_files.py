"""Read the TOML files that users write, with errors that name the place."""

from __future__ import annotations

import difflib
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from inferdiff.core.errors import UsageError
from inferdiff.text_files import read_text


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, "file"))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from error


def require_format(table: Mapping[str, Any], newest: int, where: str, *, needed: bool) -> None:
    version = table.get("format", None if needed else 1)
    if type(version) is not int or version < 1:
        raise UsageError(f"{where} needs the line `format = {newest}` at its top.")
    if version > newest:
        raise UsageError(f"{where} has format {version}; this inferdiff reads up to {newest}. Upgrade it.")


def refuse_unknown(table: Mapping[str, Any], known: Sequence[str], where: str) -> None:
    for name in table:
        if name not in known:
            close = difflib.get_close_matches(name.lower(), known, n=1)
            advice = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(known)}."
            raise UsageError(f"{where} has the unknown key {name!r}. {advice}")


def texts(value: Any, what: str) -> tuple[str, ...]:
    """One text counts as a list of one."""
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) and each.strip() for each in values):
        raise UsageError(f"{what} must be a list of texts, each in quotes and not empty.")
    return tuple(each.strip() for each in values)
