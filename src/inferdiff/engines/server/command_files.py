"""The state of the files that a launch command reads, as far as its words show them."""

from __future__ import annotations

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from inferdiff.core.launch import Launch, Role, Use

_LIBRARY = re.compile(r"\.(so|dylib|dll)\b")
_BETWEEN_NAMES = re.compile(r'[,:="]')
"""A value can hold several names, as in a.gguf:0.5,b.gguf:1 or NAME=PATH or JSON."""


def states_of_its_files(launch: Launch) -> list[tuple[str, int, int]]:
    """The path, size and time of each. They change when the program is built again, or the model converted again."""
    deciding = [setting for setting in launch.settings if setting.role != Role.INERT or setting.use == Use.ADAPTER]
    values = [value for setting in deciding for value in setting.values]
    names = [name for value in values for name in _BETWEEN_NAMES.split(value)]
    paths: set[Path] = set()
    for word in {*launch.program, *values, *names}:
        with contextlib.suppress(OSError, ValueError):  # most words name no file
            paths.update(_files_behind(word))
    states = {path: path.stat() for path in sorted(paths) if path.is_file()}
    return [(str(path), state.st_size, state.st_mtime_ns) for path, state in states.items()]


def _files_behind(word: str) -> Iterator[Path]:
    path = Path(word).absolute()
    if word and path.is_dir():
        yield from path.iterdir()
    elif path.is_file():
        yield path
        if "-00001-of-" in path.name:
            yield from (part for part in path.parent.iterdir() if "-of-" in part.name)
    if executable := shutil.which(word):
        program = Path(executable).resolve()
        yield program
        for folder in filter(Path.is_dir, (program.parent, program.parent.parent / "lib")):
            yield from (library for library in folder.iterdir() if _LIBRARY.search(library.name))
