"""The files that hold recorded scores: JSON Lines, JSON, Parquet, and what ``torch.save`` writes."""

from __future__ import annotations

import io
import json
import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from inferdiff.core.documents import BeyondLimits, parse
from inferdiff.core.errors import UsageError, first_line
from inferdiff.importing import explaining_what_is_missing
from inferdiff.inputs.json_values import why_not_json
from inferdiff.inputs.parquet import parquet_rows
from inferdiff.models.kinds import Name
from inferdiff.text_files import read_bytes, read_text

_MOST_BYTES = 200_000_000
_WHAT = "file of scores"

Values = Iterator[tuple[str, Any]]
"""Each has its place in the file, for messages."""


def holds_scores(name: Name) -> bool:
    suffix = name.path.suffix.lower()
    is_part_of_a_model = suffix == ".json" and (name.path.parent / "config.json").is_file()
    return name.start is not None and suffix in _READERS and not is_part_of_a_model and not name.is_a_recording


def values_of(path: Path) -> Values:
    """Each is one sequence, or a batch of them."""
    for where, value in _READERS.get(path.suffix.lower(), _json)(path):
        if isinstance(value, dict) and isinstance(value.get("samples"), list):  # slime's dump of a rollout
            value = value["samples"]
        if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
            yield from ((f"{where}, entry {number}", entry) for number, entry in enumerate(value, start=1))
        else:
            yield where, value


def _json(path: Path) -> Values:
    """One value on each line, or else a single value over many lines."""
    text = read_text(path, _WHAT, _MOST_BYTES)
    if re.match(r"\s*[\[{]+[ \t]*[\r\n]", text):
        yield str(path), _parsed(text, path, 1)
        return
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        if line.strip():
            yield f"{path}, line {number}", _parsed(line.rstrip(), path, number)


def _parsed(text: str, path: Path, line: int) -> Any:
    try:
        return parse(text)
    except BeyondLimits as error:
        raise UsageError(f"{path}, line {line} {error}.") from error
    except json.JSONDecodeError as error:
        where = f"{path}, line {line + error.lineno - 1}"
        raise UsageError(f"{where} is not JSON: {why_not_json(error)}.") from error


def _parquet(path: Path) -> Values:
    return parquet_rows(path, _WHAT, _MOST_BYTES)


def _torch(path: Path) -> Values:
    with explaining_what_is_missing():
        import torch  # late: it is slow to import

    data = read_bytes(path, _WHAT, _MOST_BYTES)
    try:
        saved = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"{path} holds more than tensors, lists and dicts, and loading other objects can run code. "
            "Save plain data with torch.save, such as vars(experience) or dict(batch)."
        ) from error
    except Exception as error:  # a damaged file raises errors of many kinds
        raise UsageError(f"Cannot read {path} as a file of torch.save ({first_line(error)}).") from error
    yield str(path), saved


_READERS = {".jsonl": _json, ".ndjson": _json, ".json": _json, ".parquet": _parquet, ".pq": _parquet, ".pt": _torch}
