"""The one archive that an acceptance leaves: its summary, and as much of what the jobs wrote as fits."""

from __future__ import annotations

import json
import os
import tarfile
import zlib
from pathlib import Path
from typing import Any

from acceptance.parts import COMPARISONS, ENVIRONMENT, LOG, RESULTS, TRIALS

FORMAT = 1
LARGEST = 15_000_000
_LOG_BYTES = 1_000_000
_HEADER_BYTES = 512
_KEPT_FIRST = (ENVIRONMENT, TRIALS, LOG, RESULTS, COMPARISONS)
"""`inferdiff report` makes a page again from its results, so pages and scripts are the first to be left out."""


def write_archive(work: Path, summary: dict[str, Any], text: str, folder: Path, largest: int = LARGEST) -> Path:
    """Pack ``work`` into a new archive of that name in ``folder``, and return it."""
    files = [path for path in work.rglob("*") if path.is_file() and not _is_scratch(path.relative_to(work))]
    for file in files:
        if file.name == LOG:
            _shorten(file)
    summary_bytes = (json.dumps(summary) + text).encode(errors="replace")
    room = largest - _packed_size(summary_bytes) - 3 * _HEADER_BYTES
    kept = []
    left_out = []
    for file in sorted(files, key=_priority):
        size = _packed_size(file.read_bytes())
        if size <= room:
            room -= size
            kept.append(file)
        else:
            left_out.append(file.relative_to(work).as_posix())
    stored = {"format": FORMAT, **summary, "left_out": left_out}
    (work / "summary.json").write_text(json.dumps(stored, indent=2, allow_nan=False) + "\n")
    (work / "summary.txt").write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
    partial = folder / f".{work.name}-{os.getpid()}.partial"
    try:
        with tarfile.open(partial, "w:gz", compresslevel=6) as archive:
            for file in (work / "summary.txt", work / "summary.json", *sorted(kept)):
                archive.add(file, file.relative_to(work.parent))
        return partial.rename(_unused_path(folder, work.name))
    finally:
        partial.unlink(missing_ok=True)


def _packed_size(content: bytes) -> int:
    return len(zlib.compress(content)) + _HEADER_BYTES


def _unused_path(folder: Path, stem: str) -> Path:
    path = folder / f"{stem}.tar.gz"
    number = 1
    while path.exists():
        number += 1
        path = folder / f"{stem}-{number}.tar.gz"
    return path


def _is_scratch(path: Path) -> bool:
    """Whether it is a report's lock, or a part of Hypothesis's database."""
    return path.name.startswith(".") or "examples" in path.parts


def _priority(file: Path) -> tuple[int, int]:
    rank = _KEPT_FIRST.index(file.name) if file.name in _KEPT_FIRST else len(_KEPT_FIRST)
    return rank, file.stat().st_size


def _shorten(log: Path) -> None:
    """Cut the middle out of a long log."""
    extra = log.stat().st_size - _LOG_BYTES
    if extra > 0:
        with log.open("rb") as file:
            start = file.read(_LOG_BYTES // 2)
            file.seek(extra, os.SEEK_CUR)
            end = file.read()
        log.write_bytes(start + f"\n[{extra:,} bytes are left out here.]\n".encode() + end)
