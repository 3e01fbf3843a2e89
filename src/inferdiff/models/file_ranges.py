"""Read parts of large files without mapping them, so that what has been read does not stay in the process's memory."""

from __future__ import annotations

import contextlib
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from inferdiff.core.errors import UsageError, first_line

_ADVISED_BYTES = 128 * 1024
"""Linux fetches no more for one piece of advice than the disk's own window, which can be this small."""


class FileRange(NamedTuple):
    path: Path
    start: int
    size: int

    def read_into(self, buffer: Any) -> None:
        """Fill ``buffer``, which is a flat array of ``size`` bytes."""
        try:
            with self.path.open("rb", buffering=0) as file:
                file.seek(self.start)
                rest = memoryview(buffer)
                while rest and (count := file.readinto(rest)):
                    rest = rest[count:]
        except OSError as error:
            raise UsageError(f"Cannot read {self.path} ({first_line(error)}).") from error
        if rest:
            raise UsageError(f"{self.path} is cut off: it ends before byte {self.start + self.size:,}.")

    def read_ahead(self) -> None:
        """Have the system fetch these bytes into its cache, where it can. It returns at once."""
        if hasattr(os, "posix_fadvise"):
            _adviser(os.getpid()).submit(self._advise)

    def _advise(self) -> None:
        end = self.start + self.size
        with contextlib.suppress(OSError), self.path.open("rb", buffering=0) as file:  # the read will say what is wrong
            for start in range(self.start, end, _ADVISED_BYTES):
                os.posix_fadvise(file.fileno(), start, min(_ADVISED_BYTES, end - start), os.POSIX_FADV_WILLNEED)


@functools.cache
def _adviser(process: int) -> ThreadPoolExecutor:
    """A thread of this process, since advice waits while the disk's queue is full."""
    return ThreadPoolExecutor(1, "read-ahead")
