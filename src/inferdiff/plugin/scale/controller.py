"""A run's part in the controller of pytest-xdist: it agrees on the plan with the workers, and writes their results."""

from __future__ import annotations

import contextlib
import json
import queue
import time

import execnet
import msgspec
import pytest

from inferdiff.core.errors import UsageError
from inferdiff.core.options import Options
from inferdiff.core.results import Result
from inferdiff.plugin.run import Plan, Progress, Run
from inferdiff.plugin.scale.gateways import Gateways
from inferdiff.plugin.scale.scheduler import Node, Scheduler
from inferdiff.plugin.scale.wire import CHANNEL, ORDERS, Orders
from inferdiff.runner.earlier import earlier_inputs

_GRACE_SECONDS = 5.0
"""How long a stopped run waits for findings that workers were still diagnosing."""
_DIED_TWICE = (
    "two workers in turn died in this check, perhaps for lack of memory. "
    "--python runs the engine in a process of its own, which shows whether it is the engine that dies"
)


class Controller(Run):
    def __init__(self, options: Options, on_progress: Progress | None = None) -> None:
        super().__init__(options, on_progress)
        self._orders = Orders(options, earlier_inputs(options.out)).encode()
        self._inbox: queue.SimpleQueue[tuple[str, str | None]] = queue.SimpleQueue()
        self._channels: dict[str, execnet.Channel] = {}
        self._plans: dict[str, Plan] = {}
        self._files: dict[str, str] = {}
        self._ids: list[str] | None = None
        self._groups: dict[str, int] = {}
        self._died_in: set[str] = set()
        self._lost = 0

    def pytest_configure(self, config: pytest.Config) -> None:
        super().pytest_configure(config)
        self._gateways = Gateways(self, config, self._lose_worker)
        config.pluginmanager.register(self._gateways)

    def pytest_configure_node(self, node: Node) -> None:
        name = node.gateway.id
        channel = node.gateway.newchannel()
        self._channels[name] = channel
        channel.setcallback(lambda message: self._inbox.put((name, message)), endmarker=None)
        node.workerinput |= {ORDERS: self._orders, CHANNEL: channel}

    def pytest_xdist_make_scheduler(self, config: pytest.Config) -> Scheduler:
        gateways = self._gateways
        self._scheduler = Scheduler(self, gateways.workers, config.getoption("dist"), keeps_workers=gateways.has_hosts)
        return self._scheduler

    def pytest_xdist_node_collection_finished(self, node: Node, ids: list[str]) -> None:
        self._read_inbox()
        self._ids = ids if self._ids is None else self._ids
        if ids != self._ids:
            difference = min(set(ids) ^ set(self._ids), default="their order")
            self.stop(f"The workers collected different tests; the first difference is {difference}.")

    def pytest_runtest_logreport(self) -> None:
        self._read_inbox()

    def pytest_testnodedown(self, node: Node, error: object) -> None:
        self._read_inbox()
        if isinstance(error, execnet.RemoteError) and node.gateway.id not in self._plans:
            cause = str(error).strip().rpartition("\n")[2]
            self.stop(f"A worker cannot start on {self._gateways.where(node.gateway.id)}: {cause}")

    def group_of(self, nodeid: str) -> int | None:
        return self._groups.get(nodeid)

    def runs_again(self, nodeid: str, node: Node) -> bool | None:
        if nodeid in self._done:
            return None
        if nodeid not in self._died_in:
            self._died_in.add(nodeid)
            return True
        try:
            self._record(nodeid, self._unfinished(nodeid, _DIED_TWICE, self._plans[node.gateway.id].run))
        except UsageError as error:
            self.stop(error)
        return False

    def _lose_worker(self) -> None:
        self._lost += 1
        if self._lost == self._gateways.workers:
            self.stop("Every worker is lost, and none can be started again.")
        self._scheduler.expect_fewer()

    def _read_inbox(self) -> None:
        """Handle the workers' messages. Each arrives, in a thread of execnet, before xdist's event that follows it."""
        try:
            while not self._inbox.empty():
                self._handle_message(*self._inbox.get())
            if self.error:
                raise UsageError(self.error)
        except UsageError as error:
            self.stop(error)

    def _handle_message(self, worker: str, message: str | None) -> None:
        kind, *content = json.loads(message or '["end"]')
        if kind == "result":
            self._record(content[0], Result(**content[1]))
        elif kind == "end":
            self._channels.pop(worker, None)
        elif kind == "error":
            self.error = self.error or self._on_host(worker, content[0])
        elif not self.error:
            self._take_plan(worker, msgspec.convert(content[0], Plan), *content[1:])

    def _take_plan(self, worker: str, plan: Plan, groups: list[list[str]], files: dict[str, str]) -> None:
        """The first worker's plan is the run's. Every other worker must have the same checks and files."""
        self._plans[worker] = plan
        first = next(iter(self._plans))
        if first == worker:
            self._groups = {nodeid: number for number, group in enumerate(groups) for nodeid in group}
            self._files = files
            self._begin(plan)
            return
        hosts = " and ".join(self._gateways.where(name) for name in (first, worker))
        if plan.checks != self.plan.checks:
            cause = plan.before or self.plan.before or "Give each the same models."
            self.error = f"The workers on {hosts} do not have the same checks. {cause}"
        elif differing := [name for name, digest in files.items() if digest != self._files.get(name)]:
            self.error = f"The {differing[0]} must be the same for the workers on {hosts}."

    def _on_host(self, worker: str, message: str) -> str:
        return f"On {self._gateways.where(worker)}: {message}" if self._gateways.has_hosts else message

    def _finish(self, session: pytest.Session) -> None:
        for channel in self._channels.values():
            with contextlib.suppress(OSError):
                channel.send("stop")
        deadline = time.monotonic() + _GRACE_SECONDS
        with contextlib.suppress(queue.Empty, KeyboardInterrupt):
            while self._channels.keys() & self._plans.keys():
                worker, message = self._inbox.get(timeout=max(0, deadline - time.monotonic()))
                self._handle_message(worker, message)
        if self._done or not self.error:
            super()._finish(session)
        if self._died_in and not self._done:  # xdist was told of no failure, since the check was to run again
            self.text = "No verdict. The workers died before any check had finished."
            session.exitstatus = session.exitstatus or pytest.ExitCode.INTERRUPTED
