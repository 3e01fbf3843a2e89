"""Turn the user's files into text: UTF-8, or whatever a byte-order mark says."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path

import webencodings

from inferdiff.core.errors import UsageError

_CHUNK_BYTES = 1 << 16


def read_bytes(path: Path, what: str, most_bytes: int | None = None) -> bytes:
    """The content of a file. ``what`` is a noun for it in messages, such as "prompt file"."""
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1 if most_bytes else most_bytes)
    except OSError as error:
        raise UsageError(f"Cannot read the {what} {path}: {error.strerror}.") from error
    if most_bytes and len(data) > most_bytes:
        raise UsageError(f"{path} is larger than the {most_bytes // 10**6} MB that a {what} may have. Split it.")
    return data


def read_text(path: Path, what: str, most_bytes: int | None = None) -> str:
    data = read_bytes(path, what, most_bytes)
    try:
        text: str = webencodings.decode(data, "utf-8", "strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line} is not UTF-8 text. Save the file as UTF-8.") from error
    if "\0" in text:
        raise UsageError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save the file as UTF-8.")
    return text


def chunks(path: Path, errors: str) -> Iterator[str]:
    """The text of a file of any size, in chunks. ``errors`` is as for ``bytes.decode``."""
    with path.open("rb") as file:
        byte_chunks = iter(functools.partial(file.read, _CHUNK_BYTES), b"")
        text_chunks, _encoding = webencodings.iter_decode(byte_chunks, "utf-8", errors)
        yield from text_chunks
