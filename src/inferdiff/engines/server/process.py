"""A server's process: on loopback, for as long as it is needed, and never longer than the run."""

from __future__ import annotations

import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from inferdiff.core.errors import DidNotStart
from inferdiff.core.processes.child import Child, Exit
from inferdiff.engines.server import logs
from inferdiff.engines.server.client import MODELS, Client

LOOPBACK = "127.0.0.1"
_TIME_TO_FREE_THE_PORT = 5.0


def free_port() -> int:
    with socket.socket() as unused:
        unused.bind((LOOPBACK, 0))
        return int(unused.getsockname()[1])


class Process:
    """A server that can be started again on the same port. It has ``patience`` seconds to come up."""

    def __init__(self, title: str, port: int, log: Path, patience: float) -> None:
        self.url = f"http://{LOOPBACK}:{port}"
        self._port = port
        self._title = title
        self._log = log
        self._patience = patience
        self._child: Child | None = None

    def start(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        """Start the server, and return once it lists its models. One that runs already is stopped first."""
        self.stop()
        self._require_the_port()
        try:
            self._child = Child.start(command, environment=variables, log=self._log)
        except OSError as error:
            raise DidNotStart(f"{self._title} did not start: {command[0]}: {error.strerror}") from error
        deadline = time.monotonic() + self._patience
        client = Client(self.url, 2)
        while True:
            answers = client.optional_json(MODELS) is not None
            if ended := self._child.wait(0 if answers else 0.1):
                raise DidNotStart(f"{self._title} did not start: {self._why_it_ended(ended)}")
            if answers:
                return
            if time.monotonic() > deadline:
                reason = self.why_it_fails(f"it took more than {self._patience:g} s (see --timeout).")
                self.stop()
                raise DidNotStart(f"{self._title} did not start: {reason.removesuffix('.')}")

    @property
    def is_running(self) -> bool:
        return self._child is not None and self._child.wait(0) is None

    def stop(self) -> None:
        if self._child:
            self._child.stop()

    def why_it_fails(self, error: str) -> str:
        """The cause of an error in a request. A server that loads its model late may tell that only in its log."""
        if self._child and (ended := self._child.wait(0)):
            return self._why_it_ended(ended)
        logged = logs.first_error(self._read_log())
        return f"{error} Its log says: {logged}" if logged else error

    def _why_it_ended(self, ended: Exit) -> str:
        log = self._read_log()
        if ended.signal_name == "SIGKILL":
            return "it was killed, as happens when the machine has too little memory"
        if error := logs.first_error(log):
            return error
        if ended.code == 0:
            return (
                "the command ended without an error, but a server must stay in the foreground. "
                f"If it has left a daemon at {self.url}, stop that. Its last line was {logs.last_line(log)!r}"
            )
        return f"it {ended}. Its last line was {logs.last_line(log)!r}"

    def _require_the_port(self) -> None:
        """A server that has outlived its stop would answer in place of the next, and every command would agree."""
        deadline = time.monotonic() + _TIME_TO_FREE_THE_PORT
        while _is_listened_on(self._port):
            if time.monotonic() > deadline:
                raise DidNotStart(
                    f"{self._title} did not start: something still listens at {self.url}. "
                    "The command must keep its server in the foreground, and not make it a daemon"
                )
            time.sleep(0.1)

    def _read_log(self) -> str:
        return self._log.read_text(errors="replace")


def _is_listened_on(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((LOOPBACK, port)) == 0
