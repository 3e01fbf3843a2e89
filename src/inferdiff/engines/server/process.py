"""A server's process: on loopback, for as long as it is needed, and never longer than the run."""

from __future__ import annotations

import re
import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from inferdiff.core.errors import DidNotStart
from inferdiff.core.processes.child import Child
from inferdiff.engines.server.client import MODELS, Client

LOOPBACK = "127.0.0.1"
_ERROR = re.compile(r"\b(\w*Error|error): .*|Value error, .*")
_WARNING = re.compile(r"\bwarn(ing)?\b|Warning:", re.IGNORECASE)
"""A warning may quote an error that has not happened, as vLLM's about the limit of open files does."""


def free_port() -> int:
    with socket.socket() as unused:
        unused.bind((LOOPBACK, 0))
        return int(unused.getsockname()[1])


class Process:
    """A server that can be started again on the same port. It has ``patience`` seconds to come up."""

    def __init__(self, title: str, port: int, log: Path, patience: float) -> None:
        self.url = f"http://{LOOPBACK}:{port}"
        self._title = title
        self._log = log
        self._patience = patience
        self._child: Child | None = None

    def start(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        """Start the server, and return once it lists its models. One that runs already is stopped first."""
        self.stop()
        try:
            self._child = Child.start(command, environment=variables, log=self._log)
        except OSError as error:
            raise DidNotStart(f"{self._title} did not start: {command[0]}: {error.strerror}") from error
        deadline = time.monotonic() + self._patience
        client = Client(self.url, 2)
        while client.optional_json(MODELS) is None:
            if self._child.wait(0.1):
                raise DidNotStart(f"{self._title} did not start: {self.first_error()}")
            if time.monotonic() > deadline:
                self.stop()
                raise DidNotStart(
                    f"{self._title} did not start: it took more than {self._patience:g} s (see --timeout)"
                )

    @property
    def is_running(self) -> bool:
        return self._child is not None and self._child.wait(0) is None

    def stop(self) -> None:
        if self._child:
            self._child.stop()

    def first_error(self) -> str:
        """The log's first error, or else its last line. A later error is the front end's, and gives no cause."""
        lines = self._log.read_text(errors="replace").strip().splitlines() or ["it gave no reason"]
        for line in lines:
            error = _ERROR.search(line)
            if error and "Import" not in error[0] and not _WARNING.search(line[: error.start()]):
                return error[0][:300]
        return lines[-1][:300]
