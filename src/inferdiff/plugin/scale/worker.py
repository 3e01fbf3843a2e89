"""A run's part in a worker of pytest-xdist. Its plan, results and refusal go to the controller on a channel."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import hypothesis.configuration
import pytest

from inferdiff.checks.goldens import DEFAULT_FOLDER
from inferdiff.core.errors import UsageError
from inferdiff.core.results import Result
from inferdiff.core.scratch import Scratch
from inferdiff.plugin.run import Plan, handle_during
from inferdiff.plugin.scale.wire import CHANNEL, ORDERS, Orders
from inferdiff.plugin.session import Session
from inferdiff.runner import preflight


class WorkerSession(Session):
    def __init__(self, workerinput: dict[str, Any]) -> None:
        orders = Orders.decode(workerinput[ORDERS])
        super().__init__(orders.options, earlier=orders.earlier)
        self._channel = workerinput[CHANNEL]
        self._name = workerinput["workerid"]
        self._workers = workerinput["workercount"]
        self._ending = False

    def pytest_configure(self, config: pytest.Config) -> None:
        super().pytest_configure(config)
        if config.inipath == Path(os.devnull):  # this is no run of the user's pytest, so it leaves no .hypothesis
            scratch = Scratch()
            hypothesis.configuration.set_hypothesis_home_dir(scratch.path)
            config.add_cleanup(scratch.remove)
        if threading.current_thread() is threading.main_thread():
            handle_during(config, signal.SIGINT, self._stop_once)
            self._channel.setcallback(self._interrupt, endmarker=None)

    @pytest.hookimpl(tryfirst=True)  # before xdist tells the controller that this worker is ready
    def pytest_collection_finish(self) -> None:
        try:
            self._prepare()
        except UsageError as error:
            self._send("error", str(error))

    def pytest_runtestloop(self, session: pytest.Session) -> None:
        """Do nothing, since a worker makes its plan when the collection ends."""

    def stop(self, error: UsageError | str) -> NoReturn:
        self._send("error", str(error))
        super().stop(error)

    def _begin(self, plan: Plan) -> None:
        self.plan = plan
        if plan.run:
            plan.run["worker"] = self._name
        files = preflight.input_digests(self.options) if plan.checks else {}
        if plan.checks and not self.options.update_goldens:
            folder = self.options.goldens or DEFAULT_FOLDER
            files[f"goldens in {folder}"] = preflight.digest(sorted(folder.glob("*.json")))
        self._send("plan", asdict(plan), [[item.nodeid for item in group] for group in self._groups], files)

    def _record(self, nodeid: str, result: Result) -> None:
        self._send("result", nodeid, asdict(result))
        self._count(nodeid, result)

    def _finish(self, session: pytest.Session) -> None:
        self._ending = True
        self._record_interrupted()
        self._send("end")

    def _interrupt(self, message: object) -> None:
        """The controller asks its workers to stop, or is gone. execnet calls this in a thread of its own."""
        main_thread = threading.main_thread().ident
        if main_thread and not self._ending:
            signal.pthread_kill(main_thread, signal.SIGINT)

    def _stop_once(self, *_: object) -> None:
        """Ctrl-C comes twice: from the terminal, and through the controller."""
        if not self._ending:
            self._ending = True
            raise KeyboardInterrupt

    def _send(self, *message: object) -> None:
        with contextlib.suppress(OSError):  # the controller is gone
            self._channel.send(json.dumps(message))
