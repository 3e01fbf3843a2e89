"""The ``[tool.inferdiff]`` table of the user's pyproject.toml."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from inferdiff.errors import UsageError
from inferdiff.toml_files import read_toml, refuse_unknown, require_format, texts

FORMAT = 1


def read_settings() -> dict[str, Any]:
    """The fields of ``Options`` that the nearest pyproject.toml sets, or the file that INFERDIFF_SETTINGS names."""
    if named := os.environ.get("INFERDIFF_SETTINGS"):
        path = Path(named).expanduser()
    else:
        files = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
        if (nearest := next(filter(os.path.isfile, files), None)) is None:
            return {}
        path = nearest
    tools = read_toml(path).get("tool", {})
    table, where = tools.get("inferdiff", {}) if isinstance(tools, dict) else {}, f"[tool.inferdiff] in {path}"
    if not isinstance(table, dict):
        raise UsageError(f"{where} must be a table.")
    table = {name.replace("_", "-"): value for name, value in table.items()}
    require_format(table, FORMAT, where, needed=False)
    refuse_unknown(table, ("format", "accept", "known-issues"), where)
    known = texts(table.get("known-issues", []), f"{where}: known-issues")
    return {
        "accept": texts(table.get("accept", []), f"{where}: accept"),
        "known_issues": tuple(path.parent / Path(each).expanduser() for each in known),
    }
