"""Run the packaged suites through pytest, apart from any pytest configuration around the caller."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from unittest import mock

import hypothesis.configuration
import pytest
from rich import progress
from rich.console import Console

from inferdiff.harness.session import PLUGIN_NAME, Relay, Session
from inferdiff.options import Options
from inferdiff.resources import SUITES


class _Launcher:
    def __init__(self, session: Session) -> None:
        self._session = session

    def pytest_addoption(self, pluginmanager: pytest.PytestPluginManager) -> None:
        pluginmanager.register(self._session, PLUGIN_NAME)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._session.error = f"inferdiff cannot load its own suites:\n{report.longreprtext}"


def run_suites(
    options: Options, on_progress: Callable[[int, int, str], None] | None = None, relay: Relay | None = None
) -> Session:
    session = Session(options, on_progress, relay)
    arguments = [str(SUITES), "-c", os.devnull, f"--rootdir={SUITES}", f"--confcutdir={SUITES}", "--capture=no"]
    arguments += ["--import-mode=importlib", "--assert=plain", "--disable-plugin-autoload", "-W", "ignore"]
    for plugin in ("terminal", "cacheprovider", "faulthandler", "logging", "unraisableexception"):
        arguments += ["-p", f"no:{plugin}"]
    with (
        mock.patch.dict(os.environ, {"PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}),
        tempfile.TemporaryDirectory(prefix="inferdiff-") as scratch,
    ):
        hypothesis.configuration.set_hypothesis_home_dir(scratch)  # or it leaves .hypothesis in the user's folder
        try:
            pytest.main(arguments, plugins=[_Launcher(session)])
        finally:
            hypothesis.configuration.set_hypothesis_home_dir(None)
    return session


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[int, int, str], None]]:
    """A bar on a terminal. In a log, a line for each tenth of the checks."""
    console = Console(stderr=True)
    columns = (
        progress.BarColumn(bar_width=24),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    with progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("fetching the model", total=None)

        def show(done: int, total: int, check: str) -> None:
            bar.update(task, completed=done, total=total, description=check)
            if not console.is_terminal and done % max(1, total // 10) == 0:
                print(f"[{done + 1}/{total}] {check}", file=sys.stderr, flush=True)

        yield show
