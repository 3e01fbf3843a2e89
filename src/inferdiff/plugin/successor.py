"""A fresh process that runs the remaining checks, after a CUDA error has left the run's own without a device."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from inferdiff.core.errors import NotRun, UsageError
from inferdiff.core.options import Options
from inferdiff.core.results import Result
from inferdiff.runner.earlier import EarlierInputs

_BOOT = "import sys; from inferdiff.plugin.understudy import serve; serve(int(sys.argv[1]))"


class Answered(Exception):
    """Ends a check in the run's own process with the result that it had in the successor."""

    def __init__(self, result: Result) -> None:
        super().__init__(result.reason)
        self.result = result


class Successor:
    """It starts on first use, and again after each check that poisons or ends it."""

    def __init__(self, options: Options, earlier: EarlierInputs, job: list[dict[str, Any]]) -> None:
        """``job`` names the checks of all shards, which decide turns and peers as they do in the run."""
        self._orders = options, earlier, job
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def run(self, check: dict[str, Any]) -> Result:
        try:
            connection = self._running[1] if self._running else self._start()
            connection.send(check)
            answer, spent = connection.recv()
        except (EOFError, OSError) as error:
            self.close()
            raise NotRun("the process that took over after a CUDA error died in this check") from error
        if spent:
            self.close()
        if not isinstance(answer, Result):
            raise UsageError(answer)
        return answer

    def close(self) -> None:
        if self._running:
            (process, connection), self._running = self._running, None
            connection.close()  # which has it end its workers and remove its files
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
            process.wait()

    def _start(self) -> Connection:
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                pass_fds=[theirs.fileno()],
            )
        self._running = process, ours
        ours.send(self._orders)
        return ours
