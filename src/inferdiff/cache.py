"""Where converted models and worker environments are kept, and how an entry is made safely."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock

from inferdiff.core.errors import UsageError
from inferdiff.core.paths import user_path

_READY = ".ready"
_UNFINISHED = ".inferdiff-unfinished"
"""Ends the name of a file that lies beside an entry while it is being made."""
_HASHED_BYTES = 64 << 20


def root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "inferdiff"
    return user_path(os.environ.get("INFERDIFF_CACHE") or default).absolute()


def passes() -> tuple[Path, int] | None:
    """The folder of the reference's stored passes, and the most bytes that it may hold. ``None`` if none are kept."""
    megabytes = os.environ.get("INFERDIFF_PASSES_MB", "").strip() or "2000"
    if not (megabytes.isdecimal() and len(megabytes) < 12):
        raise UsageError("INFERDIFF_PASSES_MB must be a whole number of megabytes, or 0 to keep no pass on disk.")
    return (root() / "passes", int(megabytes) * 10**6) if int(megabytes) else None


def place(name: str) -> Path:
    """The real path of an entry. What is made there may record the path, and outlive a link that led to it."""
    path = root() / name
    return Path(os.path.realpath(path.parent)) / path.name  # an entry that is itself a link is not ours to empty


def fingerprint(recipe: str, files: Iterable[Path]) -> str:
    """A hash of a recipe and its input files. Small files count by content, large ones by path, size and time."""
    digest = hashlib.sha256(recipe.encode())
    for path in sorted(files):
        status = path.stat()
        if status.st_size > _HASHED_BYTES:
            identity = f"{path.resolve()} {status.st_size} {status.st_mtime_ns}".encode(errors="replace")
        else:
            identity = path.read_bytes()
        digest.update(os.fsencode(path.name) + identity)
    return digest.hexdigest()[:20]


def is_ready(name: str) -> bool:
    return (place(name) / _READY).is_file()


def entry(name: str, make: Callable[[Path], None]) -> Path:
    """The folder ``name`` of the cache, which ``make`` fills if it is not complete.

    Of parallel runs, one makes it while the others wait. A folder counts only once it is marked as complete, so what
    an interrupted run leaves is removed and made again.
    """
    folder = place(name)
    if is_ready(name):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not is_ready(name):
                _fill(folder, make)
    except OSError as error:
        raise UsageError(f"Cannot write to the cache {root()} ({error}). INFERDIFF_CACHE names another.") from error
    return folder


def remove_unfinished() -> None:
    """Remove the entries that killed runs were making. Nobody may ever ask for the same one again."""
    for marker in root().glob(f"*/*{_UNFINISHED}"):
        folder = marker.with_suffix("")
        with contextlib.suppress(OSError), FileLock(f"{folder}.lock", timeout=0):  # a live run holds this lock
            if marker.exists() and not (folder / _READY).is_file():
                shutil.rmtree(folder, ignore_errors=True)
            marker.unlink()


def _fill(folder: Path, make: Callable[[Path], None]) -> None:
    marker = Path(f"{folder}{_UNFINISHED}")
    shutil.rmtree(folder, ignore_errors=True)
    try:
        marker.touch()
        folder.mkdir()
        make(folder)
        (folder / _READY).touch()
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    finally:
        marker.unlink(missing_ok=True)
