"""The one archive that an acceptance leaves: its summary, and as much of what the jobs wrote as fits."""

from __future__ import annotations

import itertools
import json
import os
import tarfile
import zlib
from pathlib import Path
from typing import Any

from acceptance.parts import COMPARISONS, RESULTS, TRIALS

FORMAT = 1
LARGEST = 15_000_000
_LOG_BYTES = 1_000_000
_HEADER_BYTES = 512
_BY_VALUE = ("environment.json", TRIALS, "log.txt", RESULTS, COMPARISONS)
"""`inferdiff report` makes a page again from its results, so pages and scripts are the first to be left out."""


def write_archive(work: Path, summary: dict[str, Any], text: str, folder: Path, largest: int = LARGEST) -> Path:
    """Returns the archive, which has the name of ``work`` and replaces no other."""
    files = [each for each in work.rglob("*") if each.is_file() and not _is_scratch(each.relative_to(work))]
    for log in (each for each in files if each.name == "log.txt"):
        _shorten(log)
    room = largest - len(zlib.compress((json.dumps(summary) + text).encode(errors="replace"))) - 4 * _HEADER_BYTES
    kept, left_out = [], []
    for file in sorted(files, key=_rank):
        if (size := len(zlib.compress(file.read_bytes())) + _HEADER_BYTES) <= room:
            room -= size
            kept.append(file)
        else:
            left_out.append(file.relative_to(work).as_posix())
    stored = {"format": FORMAT, **summary, "left_out": left_out}
    (work / "summary.json").write_text(json.dumps(stored, indent=2, allow_nan=False) + "\n")
    (work / "summary.txt").write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
    names = (folder / f"{work.name}{f'-{count}' * (count > 1)}.tar.gz" for count in itertools.count(1))
    partial = folder / f".{work.name}-{os.getpid()}.partial"
    try:
        with tarfile.open(partial, "w:gz", compresslevel=6) as archive:
            for file in (work / "summary.txt", work / "summary.json", *sorted(kept)):
                archive.add(file, file.relative_to(work.parent))
        return partial.rename(next(name for name in names if not name.exists()))
    finally:
        partial.unlink(missing_ok=True)


def _is_scratch(path: Path) -> bool:
    """A report's lock, and Hypothesis's database."""
    return path.name.startswith(".") or "examples" in path.parts


def _rank(file: Path) -> tuple[int, int]:
    return _BY_VALUE.index(file.name) if file.name in _BY_VALUE else len(_BY_VALUE), file.stat().st_size


def _shorten(log: Path) -> None:
    if (extra := log.stat().st_size - _LOG_BYTES) > 0:
        with log.open("rb") as file:
            start = file.read(_LOG_BYTES // 2)
            file.seek(extra, os.SEEK_CUR)
            end = file.read()
        log.write_bytes(start + f"\n[{extra:,} bytes are left out here.]\n".encode() + end)
