"""Read the user's other text: parallel sentences, and files of any size for the tokenizers."""

from __future__ import annotations

import itertools
import os
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from inferdiff.core.errors import UsageError
from inferdiff.inputs.prompts import PromptEntry
from inferdiff.text_files import chunks, read_text

PASSAGE = 6000
"""Characters. About 1,500 tokens, so a passage is a prompt of realistic size."""
_MOST_PARALLEL_BYTES = 200_000_000


def read_parallel(source: Path, target: Path) -> list[tuple[PromptEntry, str]]:
    """Two files with one sentence on each line, as in Flores-200's ``devtest/eng_Latn.devtest``."""
    sources, targets = _sentences(source), _sentences(target)
    if len(sources) != len(targets):
        raise UsageError(
            f"{source} has {len(sources):,} lines and {target} has {len(targets):,}. "
            "Line N of one must be the translation of line N of the other."
        )
    pairs = []
    for number, (sentence, translation) in enumerate(zip(sources, targets, strict=True), start=1):
        if bool(sentence.strip()) != bool(translation.strip()):
            blank, other = (target, source) if sentence.strip() else (source, target)
            raise UsageError(f"{blank}, line {number} is blank, but that line of {other} is not.")
        if sentence.strip():
            pairs.append((PromptEntry.of(sentence, f"{source}, line {number}"), translation))
    return pairs


def _sentences(path: Path) -> list[str]:
    lines = re.split(r"\r\n|\r|\n", read_text(path, "parallel text", _MOST_PARALLEL_BYTES))
    while lines and not lines[-1].strip():
        lines.pop()
    if not lines:
        raise UsageError(f"{path} holds no sentences.")
    return lines


def list_texts(paths: Sequence[Path]) -> list[Path]:
    """The named files, and the text files within the named folders, without hidden ones."""
    files = []
    for path in paths:
        if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
            if reason := _not_text(path):
                raise UsageError(f"Cannot read the text {path}: {reason}.")
            files.append(path)
            continue
        before = len(files)
        for folder, inner, names in os.walk(path):
            inner[:] = sorted(name for name in inner if not name.startswith("."))
            found = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
            files += [file for file in found if not _not_text(file)]
        if len(files) == before:
            raise UsageError(f"{path} holds no text files.")
    return files


def passages(path: Path, size: int = PASSAGE) -> Iterator[tuple[str, str]]:
    """A file in parts that end at the end of a line where they can, each with its place. Line endings are kept."""
    line, rest = 1, ""
    for more in itertools.chain(chunks(path, "replace"), [None]):
        rest += more or ""
        while len(rest) >= (1 if more is None else size):
            text = rest[:size]
            end = len(text) if len(text) < size else (text.rfind("\n") + 1 or text.rfind(" ", 1) + 1 or len(text))
            yield f"{path}, from line {line}", text[:end]
            line, rest = line + text.count("\n", 0, end), rest[end:]


def _not_text(path: Path) -> str | None:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            return "it is a pipe or a device, and a run reads a text more than once. Save it to a file"
        start = next(chunks(path, "strict"), "")
    except OSError as error:
        return str(error.strerror)
    except UnicodeDecodeError:
        return "it is not UTF-8 text"
    return "it is empty" if not start else "it holds NUL bytes, so it is not UTF-8 text" if "\0" in start else None
