"""Find and stop the processes of one process group, together with all that they have started.

A child's watchdog runs this file as a script once the parent is gone, so it imports only the standard library.

Descendants that left the group are found through ``/proc``, so only on Linux. A daemon, which has left the group and
whose parent has ended, cannot be found.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from pathlib import Path
from typing import NamedTuple

_POLL_SECONDS = 0.01
_SECONDS_TO_DIE = 5.0
"""A killed process holds its ports and its GPU memory for a moment longer."""


class _Status(NamedTuple):
    parent: int
    group: int
    start_time: int
    """Tells a process from a later one that got the same id."""


class ProcessTree:
    """The processes that descend from a group. The group's leader is the watchdog, and does not count as one."""

    def __init__(self, group: int) -> None:
        self._group = group
        self._start_times: dict[int, int] = {}
        """Of the processes seen so far, which stay members after their parent has ended."""

    def interrupt(self) -> None:
        """Send the group what Ctrl-C in a terminal would."""
        self._find_members()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._group, signal.SIGINT)

    def wait(self, seconds: float) -> None:
        """Return once every member has ended, or after this long."""
        deadline = time.monotonic() + seconds
        while self._find_members() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def kill(self) -> None:
        """Kill every member, and then the watchdog."""
        deadline = time.monotonic() + _SECONDS_TO_DIE
        while time.monotonic() < deadline:
            members = self._find_members()  # again each time, since one of them may just have started another
            if not members:
                break
            for pid in members:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(_POLL_SECONDS)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._group, signal.SIGKILL)

    def _find_members(self) -> set[int]:
        living = _living_processes()
        members = {pid for pid, status in living.items() if self._start_times.get(pid) == status.start_time}
        while True:
            groups = members | {self._group}  # a group has the id of the process that made it
            related = {pid for pid, status in living.items() if status.parent in members or status.group in groups}
            if related <= members:
                break
            members |= related
        members -= {self._group, os.getpid()}
        self._start_times |= {pid: living[pid].start_time for pid in members}
        return members


def _living_processes() -> dict[int, _Status]:
    living = {}
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            line = (folder / "stat").read_bytes()
        except OSError:  # it has just ended
            continue
        fields = line.rpartition(b")")[2].split()  # before them is the program's name, which can hold any character
        if fields and fields[0] not in (b"Z", b"X"):
            living[int(folder.name)] = _Status(parent=int(fields[1]), group=int(fields[2]), start_time=int(fields[19]))
    return living


def _stop_own_group(grace: float) -> None:
    tree = ProcessTree(os.getpgrp())
    if grace:
        tree.interrupt()
        tree.wait(grace)
    tree.kill()


if __name__ == "__main__":
    _stop_own_group(grace=float(sys.argv[1]))
