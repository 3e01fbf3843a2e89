"""Temporary folders that do not outlive a killed run for long: the next run removes them.

Each holds a lock file that its process keeps locked. The system releases the lock when that process ends, however it
ends. So a folder whose lock is free has no owner any more.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
from pathlib import Path

_PREFIX = "inferdiff-"
_LOCK = "inferdiff-scratch.lock"


class Scratch:
    """An empty folder at ``path``, in ``parent`` or else in the system's folder for temporary files.

    Making one removes those that killed runs have left in the same place.
    """

    def __init__(self, parent: Path | None = None) -> None:
        self._outer = tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True)
        outer = Path(self._outer.name).absolute()
        self._lock = (outer / _LOCK).open("wb", buffering=0)
        # The signature follows the lock, so no other run takes a folder for abandoned while it is being made.
        # On a file system without locks it stays unsigned, and only its owner removes it.
        with contextlib.suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            self._lock.write(_signature(outer))
        self.path = outer / "files"
        self.path.mkdir()
        for other in outer.parent.glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError):  # it is locked, or no scratch folder at all
                _remove_if_abandoned(other)

    def remove(self) -> None:
        self._outer.cleanup()
        self._lock.close()

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *error: object) -> None:
        self.remove()


def _signature(folder: Path) -> bytes:
    """The host and name that a folder was made with. A copy has another name, and another host's locks may not show."""
    return os.fsencode(f"{socket.gethostname()} {folder.name}")


def _remove_if_abandoned(folder: Path) -> None:
    if folder.is_symlink() or folder.stat().st_uid != os.getuid():
        return
    with (folder / _LOCK).open("r+b") as lock:
        if lock.read() == _signature(folder):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder / "files", ignore_errors=True)  # first, so that a run killed here leaves the lock file
            shutil.rmtree(folder)
