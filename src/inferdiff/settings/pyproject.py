"""The ``[tool.inferdiff]`` table of the user's pyproject.toml. Its keys are the flags, and take what they take."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inferdiff.core.errors import UsageError
from inferdiff.core.paths import user_path
from inferdiff.settings.toml_files import listed, read_toml, require_format, validate

FORMAT = 1
_VARIABLE = "INFERDIFF_SETTINGS"

Flags = Mapping[str, tuple[str, Mapping[str, Any]]]
"""For each field of ``Options``, its flag and the arguments of argparse that declare it."""

_FLAGS_ONLY = {
    "python": "a folder that you only work in must not choose a program to run",
    "server-args": "a folder that you only work in must not choose what a program is told",
    "trust-remote-code": "a file that came with a model must not choose to run the model's code",
    "update-goldens": "goldens that every run replaces could never fail",
    "resume": "only you can tell, each time, that a server has not been restarted",
    "shard": "every run would leave out the other shards",
}


def settings_file() -> Path | None:
    """The file that INFERDIFF_SETTINGS names, or else the nearest pyproject.toml."""
    if named := os.environ.get(_VARIABLE):
        return user_path(named)
    for folder in (Path.cwd(), *Path.cwd().parents):
        if os.path.isfile(folder / "pyproject.toml"):  # noqa: PTH113 (never raises)
            return folder / "pyproject.toml"
    return None


def read_settings(path: Path, flags: Flags) -> dict[str, Any]:
    """The fields of ``Options`` that the file sets."""
    document = read_toml(path)
    where = f"[tool.inferdiff] in {path}"
    tools = _tools(document)
    written = tools.get("inferdiff", {})
    if not isinstance(written, dict):
        raise UsageError(f"{where} must be a table.")
    if not written:
        if document and "inferdiff" not in tools and os.environ.get(_VARIABLE):
            raise UsageError(f"{_VARIABLE} names {path}, which has no table [tool.inferdiff]. Put its keys under that.")
        return {}
    table: dict[str, Any] = {}
    for name, value in written.items():
        key = name.replace("_", "-")
        if key in table:
            raise UsageError(f"{where} has the key {key} twice, in two spellings.")
        table[key] = value
    require_format(table, FORMAT, where, needed=False)
    for key in sorted(_FLAGS_ONLY):
        if key in table:
            raise UsageError(f"{where}: {key} is no setting, since {_FLAGS_ONLY[key]}. Use the flag --{key}.")
    schema = {flag: _schema(declared) for flag, declared in flags.values() if flag not in _FLAGS_ONLY}
    table = {flag: _values(flag, written) for flag, written in table.items()}
    validate(table, {"properties": {"format": {}, **schema}}, where)
    settings: dict[str, Any] = {}
    for name, (flag, declared) in flags.items():
        try:
            values = [_value(item, declared, path.absolute().parent) for item in table.get(flag, ())]
        except argparse.ArgumentTypeError as error:
            raise UsageError(f"{where}: {flag}: {error}.") from error
        if values and declared.get("action") == "append":
            settings[name] = tuple(dict.fromkeys(values))
        elif values:
            settings[name] = values if "nargs" in declared else values[0]
    return settings


def out_of_the_settings() -> Path | None:
    """The output folder that the settings name, whatever is wrong with their other keys."""
    with contextlib.suppress(UsageError):
        if file := settings_file():
            table = _tools(read_toml(file)).get("inferdiff")
            out = table.get("out") if isinstance(table, dict) else None
            if isinstance(out, str):
                return file.absolute().parent / user_path(out.strip())
    return None


def _tools(document: Mapping[str, Any]) -> dict[str, Any]:
    tools = document.get("tool")
    return tools if isinstance(tools, dict) else {}


def _values(flag: str, written: Any) -> list[Any]:
    """A key's values as a list. A budget may be written as a table, and an empty table sets nothing."""
    if isinstance(written, dict) and (flag == "budget" or not written):
        return [f"{name}={limit}" for name, limit in written.items()]
    return listed(written)


def _schema(declared: Mapping[str, Any]) -> dict[str, Any]:
    """The JSON schema for the list of a flag's values."""
    numeric = declared.get("metavar") in ("N", "S", "T")
    wrong_type = "{where}: {key}: {value!r} is not " + ("a number." if numeric else "a text in quotes.")
    items = {"type": ["string", "number"] if numeric else "string", "pattern": r"\S", "message": wrong_type}
    if declared.get("action") == "append":
        return {"items": items}
    count = declared.get("nargs", 1)
    wrong_count = "{where}: {key}: it takes " + ("one value." if count == 1 else f"a list of {count}.")
    return {"items": items, "anyOf": [{"maxItems": 0}, {"minItems": count, "maxItems": count}], "message": wrong_count}


def _value(written: Any, declared: Mapping[str, Any], folder: Path) -> Any:
    """One value, parsed as its flag parses it. A path is relative to ``folder``, which holds the file."""
    text = str(written)
    parse = declared.get("type", str)
    value = parse(text if "{}" in text else text.strip())  # the spaces of a template are data
    if "choices" in declared and value not in declared["choices"]:
        raise argparse.ArgumentTypeError(f"{written!r} is none of {', '.join(declared['choices'])}")
    if isinstance(value, Path):
        return folder / value
    # A model keeps its name where it can: results and goldens are matched by it.
    if declared.get("metavar") == "MODEL" and folder != Path.cwd():
        without_scheme = value.split("::")[0]
        if os.path.exists(folder / without_scheme):  # noqa: PTH110 (never raises)
            return str(folder / value)
    return value
