"""Run a server program with one command after the other, always on the same port of loopback."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from inferdiff.core.errors import DidNotStart, Finding, NotRun, UsageError
from inferdiff.core.launch import Change, Launch, SamplerFlags, Setting
from inferdiff.core.words import printable
from inferdiff.engines.server.describing import describe
from inferdiff.engines.server.key import Key
from inferdiff.engines.server.process import Process, free_port
from inferdiff.engines.server.programs.base import Program
from inferdiff.engines.server.served import Served
from inferdiff.models.urls import KEY_VARIABLE

_SHORTEST_PATIENCE = 60.0


class Launcher:
    """The server of one pairing. Its log goes into ``scratch``."""

    served: Served
    """What the running server says of itself."""

    def __init__(self, program: Program, scratch: Path, timeout: float, plain_context: int) -> None:
        """``plain_context`` is the room that a request needs in the plain run."""
        self.program = program
        self.starts = 0
        self.running: Launch | None = None
        self.served_name: str | None = None
        self.variables: Mapping[str, str] = {}
        """Variables that every start has, whatever its command says. No printed command has them."""
        self.prepare: Callable[[Mapping[str, str]], None] = lambda variables: None
        """Is called with the server's environment once it first listens."""
        self.restarted: Callable[[Served], None] = lambda served: None
        self._timeout = timeout
        self._plain_context = plain_context
        self._first_served: Served | None = None
        self._first_launch: Launch | None = None
        self._port = free_port()
        self.patience = max(timeout, _SHORTEST_PATIENCE)
        """The seconds that a start may take."""
        self._process = Process(program.title, self._port, scratch / "log", self.patience)

    def as_run(self, launch: Launch) -> Launch:
        """The command as it is really run: on loopback, and without telemetry."""
        return launch.with_settings(self.program.settings(self.program.on_loopback(self._port)))

    def run(self, launch: Launch, purpose: str) -> None:
        if self.running and set(launch.settings) == set(self.running.settings) and self._process.is_running:
            return
        self.stop()
        self._require_room(launch)
        self.starts += 1
        _show(f"Start {self.starts}, {purpose}: {launch}")
        began = time.monotonic()
        try:
            self._start(self.as_run(launch))
        except DidNotStart as failure:
            self.stop()
            reason = _without_secrets(str(failure), launch)
            _show(f"  {reason}")
            raise DidNotStart(reason) from None
        _show(f"  It answers after {time.monotonic() - began:.1f} s.")
        self.served = self.program.known(self.served, launch)
        self._first_served = self._first_served or self.served
        self._first_launch = self._first_launch or launch
        self.running = launch
        self.restarted(self.served)

    def _require_room(self, launch: Launch) -> None:
        """Raises ``DidNotStart`` if the command needs more RAM than there is, and the user's own does not."""
        if not (self._first_served and self._first_launch):
            return
        reason = self.program.lacks_room(self._first_served, launch)
        if reason and not self.program.lacks_room(self._first_served, self._first_launch):
            _show(f"No start on the CPU: {reason}.")
            raise DidNotStart(reason)

    def _start(self, launch: Launch) -> None:
        inherited = {name: value for name, value in os.environ.items() if not self.program.reads(name)}
        inherited.pop(KEY_VARIABLE, None)
        environment = {**inherited, **launch.variables, **self.variables}
        self._process.start(launch.arguments, environment)
        if self._first_served is None:
            self.prepare(environment)
        name = self.program.served_name(launch, self.served_name)
        try:
            self.served = describe(self._process.url + (f"#{name}" if name else ""), self._timeout)
        except (UsageError, NotRun, Finding) as error:
            cause = self._process.why_it_fails(str(error))
            raise DidNotStart(f"{self.program.title} started, but cannot be checked: {cause}") from error

    def stop(self) -> None:
        self.running = None
        self._process.stop()

    def changes(self, launch: Launch) -> list[Change]:
        """The program's changes, and one to the plain run's context.

        A shorter context leaves room for what optimisations had saved. A longer one tests the user's limit.
        """
        return [*self.program.changes(launch), *self.shorter_context(launch), *self._longer_context(launch)]

    def _longer_context(self, launch: Launch) -> list[Change]:
        served = self._first_served
        if not (served and served.own_context) or launch.shifts_its_context:  # each try would have to fill it
            return []
        line = self.program.longer_context(served, launch, min(served.own_context, self._plain_context))
        changes = []
        for longer in self.program.settings(line or ""):
            typed = tuple(setting for setting in launch.settings if setting.topic == longer.topic)
            if typed and longer not in typed:
                changes.append(Change(typed, longer, takes_room=True))
        return changes

    def shorter_context(self, launch: Launch) -> list[Change]:
        changes = []
        line = self._first_served and self.program.shorter_context(self._first_served, self._plain_context)
        for shorter in self.program.settings(line or ""):
            typed = tuple(setting for setting in launch.settings if setting.topic == shorter.topic)
            if shorter not in typed:
                changes.append(Change(typed, shorter, "the model's whole context"))
        return changes

    def reordered(self) -> Sequence[Setting]:
        return self.program.settings(self.program.reordered)

    def sampler_flags(self, launch: Launch) -> SamplerFlags:
        return self.program.sampler_flags(launch)


def _without_secrets(text: str, launch: Launch) -> str:
    for secret in launch.secrets:
        text = Key(secret).redact(text)
    return text


def _show(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)
