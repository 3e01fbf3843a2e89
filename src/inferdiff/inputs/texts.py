"""Find the user's text files, and read a file of any size in parts."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from inferdiff.core.errors import UsageError
from inferdiff.text_files import chunks

PASSAGE = 6000
"""In characters. That is about 1,500 tokens, so a passage is a prompt of realistic size."""


def list_texts(paths: Sequence[Path]) -> list[Path]:
    """The named files, and the text files within the named folders, without hidden ones."""
    files = []
    for path in paths:
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
            files += _texts_within(path)
        elif reason := _why_not_text(path):
            raise UsageError(f"Cannot read the text {path}: {reason}.")
        else:
            files.append(path)
    return files


def _texts_within(root: Path) -> list[Path]:
    files = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        visible = [Path(folder, name) for name in sorted(names) if not name.startswith(".")]
        files += [file for file in visible if not _why_not_text(file)]
    if not files:
        raise UsageError(f"{root} holds no text files.")
    return files


def passages(path: Path, size: int = PASSAGE) -> Iterator[tuple[str, str]]:
    """Yields the place and the text of each part of a file. Line endings are kept."""
    line = 1
    for passage in _cut(chunks(path, "replace"), size):
        yield f"{path}, from line {line}", passage
        line += passage.count("\n")


def _cut(pieces: Iterator[str], size: int) -> Iterator[str]:
    """Yields the text in parts of at most ``size``, which end with a line where they can, or else with a word."""
    rest = ""
    for piece in pieces:
        rest += piece
        while len(rest) >= size:
            head = rest[:size]
            end = head.rfind("\n") + 1 or head.rfind(" ", 1) + 1 or size
            yield head[:end]
            rest = rest[end:]
    if rest:
        yield rest


def _why_not_text(path: Path) -> str | None:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            return "it is a pipe or a device, and a run reads a text more than once. Save it to a file"
        start = next(chunks(path, "strict"), "")
    except OSError as error:
        return str(error.strerror)
    except UnicodeDecodeError:
        return "it is not UTF-8 text"
    if not start:
        return "it is empty"
    return "it holds NUL bytes, so it is not UTF-8 text" if "\0" in start else None
