"""Read the TOML files that users write, with errors that name the place."""

from __future__ import annotations

import difflib
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from inferdiff.core.documents import BeyondLimits, parse
from inferdiff.core.errors import UsageError
from inferdiff.text_files import read_text


def read_toml(path: Path) -> dict[str, Any]:
    try:
        table: dict[str, Any] = parse(read_text(path, "file"), tomllib.loads)
    except BeyondLimits as error:
        raise UsageError(f"{path} {error}.") from error
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from error
    return table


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


def listed(value: Any) -> list[Any]:
    """One value counts as a list of one."""
    return value if isinstance(value, list) else [value]


def validate(table: Mapping[str, Any], schema: Mapping[str, Any], where: str) -> None:
    """Raise ``UsageError`` if a table breaks a JSON schema.

    Each part of the schema has a ``message``, which may name ``{where}``, ``{key}`` and ``{value}``.
    """
    from jsonschema import Draft202012Validator  # slow to import, and most commands have nothing to validate

    refuse_unknown(table, list(schema["properties"]), where)
    for error in Draft202012Validator(schema).iter_errors(table):
        key = error.path[0] if error.path else " and ".join(name for name in schema["required"] if name not in table)
        raise UsageError(error.schema["message"].format(where=where, key=key, value=error.instance))
