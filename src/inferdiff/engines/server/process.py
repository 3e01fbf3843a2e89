"""A server's process: on loopback, for as long as it is needed, and never longer than the run."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from inferdiff.core.errors import NotRun
from inferdiff.engines.server.client import MODELS, Client

LOOPBACK = "127.0.0.1"
_WITH_ITS_PARENT = 'exec 3<&0; "$@" & child=$!; { read -r _ <&3; kill -KILL 0; } & wait $child'
"""The pipe closes when the run ends, however it ends, and that ends the whole group."""


def free_port() -> int:
    with socket.socket() as unused:
        unused.bind((LOOPBACK, 0))
        return int(unused.getsockname()[1])


class Process:
    def __init__(self, title: str, port: int, log: Path, patience: float) -> None:
        self.url = f"http://{LOOPBACK}:{port}"
        self._title, self._log, self._patience = title, log, patience
        self._running: subprocess.Popen[bytes] | None = None

    def start(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        """Returns once it lists its models. A process that runs already is stopped first."""
        self.stop()
        with self._log.open("wb") as log:
            self._running = running = subprocess.Popen(
                ["/bin/sh", "-c", _WITH_ITS_PARENT, "sh", *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=variables,
                start_new_session=True,
            )
        deadline, client = time.monotonic() + self._patience, Client(self.url, 2)
        while client.optional_value(MODELS) is None:
            if running.poll() is not None or time.monotonic() > deadline:
                late = f"it took more than {self._patience:g} s (see --timeout)" if running.poll() is None else ""
                self.stop()
                raise NotRun(f"{self._title} did not start: {late or self._last_error()}")
            time.sleep(0.1)

    def stop(self) -> None:
        if running := self._running:
            self._running = None
            with running, contextlib.suppress(ProcessLookupError):
                os.killpg(running.pid, signal.SIGKILL)

    def _last_error(self) -> str:
        """That of the engine's own process comes before the front end's, which only says that it failed."""
        lines = self._log.read_text(errors="replace").strip().splitlines() or ["it gave no reason"]
        errors = (found[0] for line in lines if (found := re.search(r"\b(\w*Error|error): .*|Value error, .*", line)))
        return next((each for each in errors if "Import" not in each), lines[-1])[:300]
