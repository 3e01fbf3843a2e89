"""Read the JSON files that describe a model, which may be damaged in any way."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from inferdiff.core.documents import BeyondLimits, parse
from inferdiff.core.errors import UsageError, first_line


def read_config(path: Path, owner: str = "") -> dict[str, Any]:
    """The JSON object in a file, or an empty one without the file. As in transformers, a byte-order mark is damage."""
    if not (path.exists() or path.is_symlink()):
        return {}
    which = f"The {path.name} of {owner or path.parent}"
    try:
        config = parse(path.read_text(encoding="utf-8"))
    except BeyondLimits as error:
        raise UsageError(f"{which} {error}.") from error
    except (OSError, ValueError) as error:
        raise UsageError(f"{which} cannot be read ({first_line(error)}).") from error
    if not isinstance(config, dict):
        raise UsageError(f"{which} holds no JSON object.")
    return config
