"""A run's account of its checks: each planned one ends with exactly one result, however the run ends."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, NoReturn, Protocol

import pytest

from inferdiff.core.errors import UsageError
from inferdiff.core.options import Options
from inferdiff.core.results import INTERRUPTED, Result
from inferdiff.core.traffic import Traffic, announcement
from inferdiff.core.words import plural, printable
from inferdiff.report.references import chosen_reference
from inferdiff.report.summary import Summary
from inferdiff.runner.cost import Cost
from inferdiff.runner.pace import Pace, Waiting
from inferdiff.runner.writer import ResultWriter

PLUGIN_NAME = "inferdiff-session"
STOPPED = "the run stopped before this check"


class Progress(Protocol):
    def starts(self, what: str, done: int, total: int, seconds_left: Callable[[], float | None]) -> None: ...

    def ends(self, result: Result) -> None: ...


@dataclass
class Plan:
    checks: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By pytest's node id, the fields of a result that are known beforehand."""
    costs: dict[str, Cost] = field(default_factory=dict)
    """By node id too. A slow check that the profile leaves out takes no time, and has no entry."""
    run: dict[str, Any] = field(default_factory=dict)
    """What every result stores of its run."""
    before: str | None = None
    """A line above the summary."""
    goldens: str | None = None
    """The folder that goldens are recorded in, if they are."""
    empty_shard: str | None = None
    """Why this shard has no check, although its job has."""


class Run:
    """The pytest hooks of the one process that writes the output folder. It imports no engine."""

    def __init__(self, options: Options, on_progress: Progress | None = None) -> None:
        self.options = options
        self.error: str | None = None
        """What was wrong with the user's input, if that ended the run."""
        self.summary: Summary | None = None
        self.text = ""
        self.plan = Plan()
        self._on_progress = on_progress
        self._started = datetime.now(UTC)
        self._done: set[str] = set()
        self._pace = Pace(options)
        self._loading: dict[str, float] = {}
        """The seconds that each check of this process took to set up."""

    @cached_property
    def _writer(self) -> ResultWriter:
        return ResultWriter(self.options, self._started)

    def pytest_configure(self, config: pytest.Config) -> None:
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and not hasattr(config, "workerinput"):
            handle_during(config, signal.SIGTERM, signal.default_int_handler)  # a cancelled job reports as Ctrl-C does

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if not (check := self.plan.checks.get(nodeid)):
            return
        self._pace.starts(self._cost_of(nodeid))
        if self._on_progress:
            what = f"{check['suite']}/{check['check']} in {check['dtype']}".removesuffix(" in any")
            total = len(self.plan.checks)
            self._on_progress.starts(what, len(self._done), total, lambda: self._pace.seconds_left(self._waiting()))

    def _waiting(self) -> Waiting:
        """The checks that still need time, the current one among them."""
        return [
            (self.plan.checks[nodeid], cost) for nodeid, cost in self.plan.costs.items() if nodeid not in self._done
        ]

    def _cost_of(self, nodeid: str) -> Cost:
        return self.plan.costs.get(nodeid, Cost())

    @pytest.hookimpl(tryfirst=True)  # before xdist ends its workers
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):
                self._finish(session)
        except UsageError as error:
            self.error = str(error)
            session.exitstatus = pytest.ExitCode.INTERRUPTED
        finally:
            self._close()

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.text:
            terminalreporter.section("inferdiff")
            terminalreporter.write_line("\n".join(filter(None, [self.plan.before, self.text])))

    def stop(self, error: UsageError | str) -> NoReturn:
        self.error = "\n".join(filter(None, [str(error), self.options.settings_note]))
        pytest.exit(self.error, returncode=2)

    def _begin(self, plan: Plan) -> None:
        if plan.checks or plan.empty_shard:
            self._writer  # noqa: B018 (takes the folder)
        self.plan = plan
        if reference := chosen_reference(plan.run):
            print(printable(f"Reference: {reference}"), file=sys.stderr, flush=True)
        if most := plan.run.get("traffic"):
            print(announcement(Traffic(**most), is_own_server="command" in plan.run), file=sys.stderr, flush=True)

    def _record(self, nodeid: str, result: Result) -> None:
        with _uninterrupted():
            if nodeid not in self._done:
                self._writer.add(result)
                self._count(nodeid, result)
                if self._on_progress:
                    self._on_progress.ends(result)

    def _count(self, nodeid: str, result: Result) -> None:
        self._done.add(nodeid)
        self._pace.saw(result, self._cost_of(nodeid), self._loading.get(nodeid, 0.0))

    def _unfinished(self, nodeid: str, reason: str, run: dict[str, Any]) -> Result:
        return Result(**self.plan.checks[nodeid], verdict="not-run", reason=reason, kind=INTERRUPTED, run=run)

    def _finish(self, session: pytest.Session) -> None:
        if self.plan.empty_shard:
            self._writer.leave_empty(self.plan.empty_shard)
            self.text = self.plan.empty_shard
            if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
                session.exitstatus = pytest.ExitCode.OK
        if not self._done:
            return
        run = {name: value for name, value in self.plan.run.items() if name != "worker"}
        for nodeid in self.plan.checks:
            if nodeid not in self._done:
                self._record(nodeid, self._unfinished(nodeid, STOPPED, run))
        self.summary, self.text = self._writer.finish()
        if self.plan.goldens:
            recorded = sum(result.suite == "golden" and result.verdict == "pass" for result in self.summary.results)
            self.text += f"\nRecorded {plural(recorded, 'golden')} in {self.plan.goldens}"
        if session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = self.summary.exit_code

    def _close(self) -> None:
        if "_writer" in vars(self):
            self._writer.close()


def handle_during(config: pytest.Config, number: int, handler: Any) -> None:
    stack = contextlib.ExitStack()
    stack.enter_context(_handling(handler, number))
    config.add_cleanup(stack.close)


@contextlib.contextmanager
def _handling(handler: Any, *numbers: int) -> Iterator[None]:
    allowed = numbers if threading.current_thread() is threading.main_thread() else ()
    usual = {number: signal.signal(number, handler) for number in allowed}
    try:
        yield
    finally:
        for number, usual_handler in usual.items():
            signal.signal(number, usual_handler)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """A result that is in the file but not yet counted would get a second line, as interrupted."""
    caught: list[int] = []
    with _handling(lambda number, _: caught.append(number), signal.SIGINT, signal.SIGTERM):
        yield
    for number in caught:
        signal.raise_signal(number)
