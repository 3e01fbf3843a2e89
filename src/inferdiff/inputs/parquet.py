"""Read the rows of a Parquet file as JSON data, without unpacking more than a given size."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from inferdiff.core.errors import UsageError, first_line
from inferdiff.inputs.field_names import listed
from inferdiff.text_files import read_bytes

_OF_A_DAMAGED_FILE = (OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError)
"""The errors that pyarrow raises beside its own."""


def parquet_rows(path: Path, what: str, most_bytes: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the place and the fields of each row. ``what`` is what messages call the file, as in "prompt file"."""
    data = read_bytes(path, what, most_bytes)
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise UsageError(
            f"Reading {path} needs pyarrow ({first_line(error)}). Run `pip install pyarrow`, or save it as JSONL."
        ) from error
    too_large = UsageError(
        f"{path} unpacks to more than the {most_bytes // 10**6} MB that a {what} may have. Split it."
    )
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        if _least_unpacked_size(file.metadata) > most_bytes:
            raise too_large
        size = 0
        for number, batch in enumerate(file.iter_batches(batch_size=1, use_threads=False), 1):
            size += batch.nbytes
            if size > most_bytes:
                raise too_large
            [row] = batch.to_pylist(maps_as_pydicts="strict")
            if len(row) < batch.num_columns:
                raise UsageError(f"{path} has two columns of one name, among {listed(batch.schema.names)}. Rename one.")
            yield f"{path}, row {number}", {name: _as_json(cell) for name, cell in row.items()}
    except (pyarrow.ArrowException, *_OF_A_DAMAGED_FILE) as error:
        raise UsageError(f"Cannot read {path} as Parquet ({first_line(error)}).") from error


def _least_unpacked_size(metadata: Any) -> int:
    """The bytes that the file's own metadata states. A repeated value is stored once, so the rows may take more."""
    size = 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            size += max(column.total_uncompressed_size, column.num_values)
    return size


def _as_json(value: Any) -> Any:
    """A cell as JSON data. Parquet gives each object the keys of all others as nulls, and may hold text as bytes."""
    if isinstance(value, dict):
        return {str(name): _as_json(member) for name, member in value.items() if member is not None}
    if isinstance(value, list):
        return [_as_json(element) for element in value]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value if isinstance(value, str | int | float | None) else str(value)
