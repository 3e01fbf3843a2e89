"""Start inferdiff in a pytest process: alone, or as the controller or a worker of pytest-xdist."""

from __future__ import annotations

import warnings

import pytest

from inferdiff.core.errors import UsageError
from inferdiff.importing import uncollected
from inferdiff.plugin.run import PLUGIN_NAME, Run
from inferdiff.plugin.scale.wire import ORDERS
from inferdiff.runner.start import options_at_start
from inferdiff.settings.flags import from_flags

_ONLY_SHOWS = ("collectonly", "help", "markers", "showfixtures", "show_fixtures_per_test", "cacheshow")


def attach(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin(PLUGIN_NAME):
        try:
            with warnings.catch_warnings(action="ignore"):
                role = _role(config)
        except UsageError as error:
            raise pytest.UsageError(str(error)) from error
        config.pluginmanager.register(role, PLUGIN_NAME)


def _role(config: pytest.Config) -> Run:
    """The plugin for this process. Each is imported on demand: a controller needs no torch, a lone run no xdist."""
    workerinput = getattr(config, "workerinput", None)
    if workerinput is not None:
        if ORDERS not in workerinput:
            raise UsageError("With pytest-xdist, name the folder of the suites itself, or pass --inferdiff.")
        with uncollected():
            from inferdiff.plugin.scale.worker import WorkerSession

        return WorkerSession(workerinput)
    runs = not any(config.getoption(name, False) for name in _ONLY_SHOWS)
    options = options_at_start(config.option) if runs else from_flags(config.option)
    if config.getoption("tx", None) and not config.option.collectonly:
        if options.command:
            raise UsageError("A launch command starts one server, so leave out pytest-xdist's -n, or give -n 0.")
        from inferdiff.plugin.scale.controller import Controller

        if config.option.dist == "no":  # xdist would ignore --tx
            config.option.dist = "load"
        return Controller(options)
    from inferdiff.engines.registry import LAUNCHES
    from inferdiff.plugin.session import Session

    return Session(LAUNCHES.completed(options))
