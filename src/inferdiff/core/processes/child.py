"""Start a child process that never outlives its parent, and learn how it ended.

Each child gets a process group of its own, so Ctrl-C reaches only the parent, which decides what becomes of it. The
group's first member is a watchdog: a shell that waits on a pipe from the parent. That pipe closes when the parent ends,
however it ends, and the watchdog then stops the child and its descendants.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

from inferdiff.core.processes import tree

_WATCHDOG = 'trap "" INT HUP; read -r _; "$@"; kill -KILL 0'
"""The last command is for when Python or its script is gone too."""
_OUTPUT_BYTES = 4000


@dataclass(frozen=True)
class Exit:
    """How a process ended. As text it continues a sentence, as in "The process exited with code 3"."""

    code: int
    """The exit code, or minus the number of the signal that ended it."""

    @property
    def signal_name(self) -> str | None:
        if self.code >= 0:
            return None
        try:
            return signal.Signals(-self.code).name
        except ValueError:
            return f"signal {-self.code}"

    def __str__(self) -> str:
        if self.signal_name is None:
            return f"exited with code {self.code}"
        return f"died of {self.signal_name} ({signal.strsignal(-self.code)})"


class _Fork:
    """A process from the fork server, with those methods of ``Popen`` that ``Child`` calls."""

    def __init__(self, function: Callable[..., None], arguments: Sequence[Any], group: int, output: int) -> None:
        with Connection(os.dup(output)) as file:  # in this form, multiprocessing hands a descriptor on
            context = multiprocessing.get_context("forkserver")
            self._process = context.Process(target=_run_in_fork, args=(function, arguments, group, file))
            self._process.start()

    def wait(self, timeout: float | None = None) -> int:
        self._process.join(timeout)
        if self._process.exitcode is None:
            raise subprocess.TimeoutExpired("fork", timeout or 0)
        return self._process.exitcode

    def send_signal(self, number: int) -> None:
        if self._process.pid and self._process.exitcode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, number)


def _run_in_fork(function: Callable[..., None], arguments: Sequence[Any], group: int, output: Connection) -> None:
    os.setpgid(0, group)
    with output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    function(*arguments)


def start_fork_server(module: str) -> None:
    """Start the process that ``Child.fork`` copies. It imports ``module`` in the background."""
    forkserver.set_forkserver_preload([module])
    forkserver.ensure_running()


class Child:
    """A running process and its descendants. ``start`` and ``fork`` make one, and leaving its ``with`` stops it."""

    def __init__(
        self, launch: Callable[[int, int], subprocess.Popen[bytes] | _Fork], log: Path | None, grace: float
    ) -> None:
        """``launch`` takes the process group to join, and the descriptor for the output."""
        self._grace = grace
        self._exit: Exit | None = None
        self._final_output = ""
        with contextlib.ExitStack() as cleanup:
            self._output = cleanup.enter_context(_output_file(log))
            watchdog = cleanup.enter_context(_start_watchdog(grace))
            self._tree = tree.ProcessTree(watchdog.pid)
            cleanup.callback(self._tree.kill)
            self._process = launch(watchdog.pid, self._output.fileno())
            self._cleanup = cleanup.pop_all()

    @classmethod
    def start(
        cls,
        command: Sequence[str | Path],
        *,
        environment: Mapping[str, str] | None = None,
        folder: Path | None = None,
        log: Path | None = None,
        pass_fds: Sequence[int] = (),
        grace: float = 0.0,
    ) -> Child:
        """Run a command. Raises ``OSError`` if it cannot start.

        Its output and its errors go to ``log``, or else to a temporary file. With ``grace``, it is interrupted when it
        must stop, and has that many seconds to end by itself before it is killed.
        """

        def launch(group: int, output: int) -> subprocess.Popen[bytes]:
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                cwd=folder,
                pass_fds=pass_fds,
                process_group=group,
            )

        return cls(launch, log, grace)

    @classmethod
    def fork(cls, function: Callable[..., None], *arguments: Any) -> Child:
        """Call a function in a copy of the fork server, which saves the time for the imports that it has made."""
        return cls(lambda group, output: _Fork(function, arguments, group, output), log=None, grace=0.0)

    def wait(self, seconds: float) -> Exit | None:
        """How it ended, or None if it still runs after this long. Descendants that it leaves behind are killed."""
        if self._exit is None:
            try:
                self._process.wait(seconds)
            except subprocess.TimeoutExpired:
                return None
        return self.kill()

    def send_signal(self, number: int) -> None:
        """Signal the child alone, and none of its descendants."""
        self._process.send_signal(number)

    def interrupt(self) -> None:
        """Ask it to stop as Ctrl-C would, and do not wait."""
        if self._exit is None:
            self._tree.interrupt()

    def stop(self) -> Exit:
        """End it and its descendants, after its time of grace if it has one."""
        try:
            if self._grace:
                self.interrupt()
                self.wait(self._grace)
        finally:  # also after a second Ctrl-C
            ended = self.kill()
        return ended

    def kill(self) -> Exit:
        """End it and its descendants at once."""
        if self._exit is None:
            self._final_output = self.output()
            self._cleanup.close()
            self._process.send_signal(signal.SIGKILL)  # it may not be in the group yet, or have left it
            self._exit = Exit(self._process.wait())
        return self._exit

    def output(self) -> str:
        """What it has printed. Of a long output, only the start and the end."""
        if self._output.closed:
            return self._final_output
        file = self._output.fileno()
        size = os.fstat(file).st_size
        if size <= _OUTPUT_BYTES:
            return os.pread(file, size, 0).decode(errors="replace")
        half = _OUTPUT_BYTES // 2
        start = os.pread(file, half, 0)
        end = os.pread(file, half, size - half)
        return (start + b"\n[...]\n" + end).decode(errors="replace")

    def last_line(self) -> str:
        return self.output().strip().rpartition("\n")[2]

    def clear_output(self) -> None:
        self._output.truncate(0)

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()


def _output_file(log: Path | None) -> IO[bytes]:
    """An empty file in append mode, so that a child writes at its start again after it was cleared."""
    if log is None:
        return tempfile.TemporaryFile("a+b", buffering=0)
    log.write_bytes(b"")
    return log.open("a+b", buffering=0)


def _start_watchdog(grace: float) -> subprocess.Popen[bytes]:
    stop_group = [sys.executable, "-I", "-S", tree.__file__, str(grace)]
    return subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG, "inferdiff-watchdog", *stop_group],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        process_group=0,
    )
