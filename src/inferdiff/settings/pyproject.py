"""The ``[tool.inferdiff]`` table of the user's pyproject.toml. Its keys are the flags, and take what they take."""

from __future__ import annotations

import argparse
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inferdiff.core.errors import UsageError
from inferdiff.settings.toml_files import read_toml, refuse_unknown, require_format

FORMAT = 1

Flags = Mapping[str, tuple[str, Mapping[str, Any]]]
"""For each field of ``Options``, its flag and the arguments of argparse that declare it."""

_FLAGS_ONLY = {
    "python": "a folder that you only work in must not choose a program to run",
    "update-goldens": "goldens that every run replaces could never fail",
    "shard": "every run would leave out the other shards",
}


def settings_file() -> Path | None:
    """The file that INFERDIFF_SETTINGS names, or else the nearest pyproject.toml."""
    if named := os.environ.get("INFERDIFF_SETTINGS"):
        return Path(named).expanduser()
    files = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    return next(filter(os.path.isfile, files), None)


def read_settings(path: Path, flags: Flags) -> dict[str, Any]:
    """The fields of ``Options`` that the file sets."""
    tools = read_toml(path).get("tool", {})
    written, where = tools.get("inferdiff", {}) if isinstance(tools, dict) else {}, f"[tool.inferdiff] in {path}"
    if not isinstance(written, dict):
        raise UsageError(f"{where} must be a table.")
    table: dict[str, Any] = {}
    for name, value in written.items():
        if (key := name.replace("_", "-")) in table:
            raise UsageError(f"{where} has the key {key} twice, in two spellings.")
        table[key] = value
    require_format(table, FORMAT, where, needed=False)
    if key := min(table.keys() & _FLAGS_ONLY.keys(), default=""):
        raise UsageError(f"{where}: {key} is no setting, since {_FLAGS_ONLY[key]}. Use the flag --{key}.")
    refuse_unknown(table, ["format", *(flag for flag, _ in flags.values() if flag not in _FLAGS_ONLY)], where)
    settings = {}
    for name, (flag, declared) in flags.items():
        if flag in table and table[flag] not in ([], {}):
            try:
                settings[name] = _setting(table[flag], declared, path.absolute().parent)
            except argparse.ArgumentTypeError as error:
                raise UsageError(f"{where}: {flag}: {error}.") from error
    return settings


def _setting(written: Any, declared: Mapping[str, Any], folder: Path) -> Any:
    if isinstance(written, dict) and declared.get("metavar") == "NAME=LIMIT":
        written = [f"{name}={limit}" for name, limit in written.items()]
    values = [_value(each, declared, folder) for each in (written if isinstance(written, list) else [written])]
    if declared.get("action") == "append":
        return tuple(dict.fromkeys(values))
    if len(values) != (wanted := declared.get("nargs", 1)):
        raise argparse.ArgumentTypeError(f"it takes {'one value' if wanted == 1 else f'a list of {wanted}'}")
    return values if wanted > 1 else values[0]


def _value(written: Any, declared: Mapping[str, Any], folder: Path) -> Any:
    numeric = declared.get("metavar") in ("N", "S")
    if not (isinstance(written, str) and written.strip()) and not (numeric and type(written) in (int, float)):
        raise argparse.ArgumentTypeError(f"{written!r} is not {'a number' if numeric else 'a text in quotes'}")
    text = str(written)
    value = declared.get("type", str)(text if "{}" in text else text.strip())  # the spaces of a template are data
    if value not in (choices := declared.get("choices", [value])):
        raise argparse.ArgumentTypeError(f"{written!r} is none of {', '.join(choices)}")
    if isinstance(value, Path):
        return folder / value
    # A model keeps its name where it can: results and goldens are matched by it.
    if declared.get("metavar") == "MODEL" and folder != Path.cwd() and os.path.exists(folder / value.split("::")[0]):  # noqa: PTH110 (never raises)
        return str(folder / value)
    return value
