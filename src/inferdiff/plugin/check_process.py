"""Run checks in another process, and get their results. ``check_server.py`` is that process's side.

The sweep uses one for each architecture. A run uses one after a CUDA error has made its own process useless.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from inferdiff.core.errors import NotRun, UsageError
from inferdiff.core.options import Options
from inferdiff.core.processes.channel import Channel
from inferdiff.core.processes.child import Child, Exit
from inferdiff.core.results import Result
from inferdiff.runner.earlier import EarlierInputs

_BOOT = """\
import sys
from inferdiff.core.processes.channel import Channel
from inferdiff.plugin.check_server import serve
serve(Channel.inherited(int(sys.argv[1])))
"""
_SECONDS_TO_EXIT = 10.0


@dataclass(frozen=True)
class Setup:
    """The first message to the process, from which it collects its checks."""

    options: Options
    earlier: EarlierInputs = field(default_factory=dict)
    job: list[dict[str, Any]] | None = None
    """The checks of all shards, if pytest's own flags may have narrowed them. They decide turns and peers."""


@dataclass(frozen=True)
class Planned:
    """The process has collected these checks."""

    checks: list[dict[str, Any]]


class CheckStarted:
    """The process has begun the next of the checks that it was asked for."""


@dataclass(frozen=True)
class CheckFinished:
    result: Result
    device_is_lost: bool
    """Whether a CUDA error has made the process useless."""


@dataclass(frozen=True)
class SessionEnded:
    error: str | None
    """What was wrong with the user's input, if that ended it."""


Event = Planned | CheckStarted | CheckFinished | SessionEnded


class CheckProcess:
    """A process that runs the checks that it is asked for, and reports each step as an ``Event``."""

    def __init__(self, setup: Setup, start: Callable[[Channel], Child]) -> None:
        """``start`` starts a process that calls ``check_server.serve`` with the channel that it is given."""
        self.channel, far_end = Channel.pair()
        with far_end:
            self.child = start(far_end)
        self._send(setup)

    def request(self, checks: Sequence[dict[str, Any]]) -> None:
        self._send(checks)

    def request_end(self) -> None:
        """Have it end its session once it has run the checks that were requested."""
        self._send(None)

    def next_event(self) -> Event | Exit:
        """Wait for its next message, or for its death."""
        try:
            event: Event = self.channel.receive()
        except EOFError:
            return self.child.wait(_SECONDS_TO_EXIT) or self.child.kill()
        return event

    def kill(self) -> None:
        self.child.kill()
        self.channel.close()

    def _send(self, message: object) -> None:
        with contextlib.suppress(EOFError):  # it has ended, and the next event says why
            self.channel.send(message)


def in_a_new_interpreter(channel: Channel) -> Child:
    """Start a check server that shares nothing with this process but its import path."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-c", _BOOT, str(channel.fileno())]
    return Child.start(command, environment=environment, pass_fds=[channel.fileno()])


class RanElsewhere(Exception):
    """Ends a check in the run's own process with the result that it had in the replacement process."""

    def __init__(self, result: Result) -> None:
        super().__init__(result.reason)
        self.result = result


class ReplacementProcess:
    """Runs a run's remaining checks after a CUDA error has left the run's own process without its device.

    It starts on first use, and again after each check that poisons or ends it.
    """

    def __init__(self, options: Options, earlier: EarlierInputs, job: list[dict[str, Any]]) -> None:
        self._setup = Setup(options, earlier, job)
        self._process: CheckProcess | None = None

    def run(self, check: dict[str, Any]) -> Result:
        if self._process is None:
            try:
                self._process = CheckProcess(self._setup, in_a_new_interpreter)
            except OSError as error:
                raise NotRun(f"no process could take over after a CUDA error: {error.strerror}") from error
        process = self._process
        process.request([check])
        event = process.next_event()
        while isinstance(event, Planned | CheckStarted):
            event = process.next_event()
        if isinstance(event, CheckFinished):
            if event.device_is_lost:
                self.close()
            return event.result
        self.close()
        if isinstance(event, SessionEnded) and event.error:
            raise UsageError(event.error)
        print(process.child.output(), end="", file=sys.stderr)
        raise NotRun("the process that took over after a CUDA error died in this check")

    def close(self) -> None:
        process = self._process
        if process is None:
            return
        self._process = None
        try:
            process.request_end()  # so that it stops its workers and removes its files
            process.child.wait(_SECONDS_TO_EXIT)
        finally:
            process.kill()
