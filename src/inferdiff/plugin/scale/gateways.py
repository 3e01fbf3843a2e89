"""Set up xdist's workers: a share of its host for each, and on other hosts their own copy of the suites."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import execnet
import pytest

from inferdiff.core.errors import UsageError, first_line
from inferdiff.plugin.arguments import isolated
from inferdiff.plugin.run import Run
from inferdiff.resources import SUITES, within_suites
from inferdiff.runner import machine

_PACKAGE = Path(__file__).resolve().parents[2]
_UNREACHABLE = (OSError, EOFError, execnet.HostNotFound, execnet.RemoteError)
_XDISTS_FOLDER = "pyexecnetcache"
_RESTARTS = 4
"""The limit of restarts for each worker, as xdist has it for ``-n``. For ``--tx`` it has no limit."""
_INTERNALS = ("_clone_node", "_max_worker_restart", "report_line", "nodemanager.roots")
"""Attributes of xdist's ``DSession``. They are no part of its API, and only this module uses them."""


def require_internals(dsession: Any) -> Any:
    """Return xdist's session, or refuse one that lacks an attribute which this module uses.

    Setting a name that xdist has dropped would do nothing, and the run would go wrong only when a worker dies.
    """
    for name in _INTERNALS:
        try:
            operator.attrgetter(name)(dsession)
        except AttributeError as error:
            raise UsageError(
                f"pytest-xdist {metadata.version('pytest-xdist')} lacks DSession.{name}, which inferdiff needs for "
                "its workers. Install pytest-xdist==3.9.0, or run in one process."
            ) from error
    return dsession


def host_of(spec: execnet.XSpec) -> str:
    """The name of the host that a worker runs on, or an empty string for this host."""
    if spec.ssh or spec.vagrant_ssh:
        return str(spec.ssh or spec.vagrant_ssh).split()[-1].rpartition("@")[2]
    return str(spec.installvia or spec.socket or spec.via or "").partition(":")[0]


def places(hosts: Sequence[str]) -> list[tuple[int, int]]:
    """For each worker, its place among those of its host, and their number."""
    return [(hosts[:index].count(host), hosts.count(host)) for index, host in enumerate(hosts)]


class Gateways:
    def __init__(self, run: Run, config: pytest.Config, on_loss: Callable[[], None]) -> None:
        self._run = run
        self._config = config
        self._on_loss = on_loss
        self._invocation = config.invocation_params
        self._specs: Sequence[execnet.XSpec] = ()
        self._spec_of: dict[str, execnet.XSpec] = {}
        self._arguments: list[str] | None = None
        self._dsession: Any = None

    @property
    def workers(self) -> int:
        return len(self._specs)

    @property
    def has_hosts(self) -> bool:
        return self._arguments is not None

    def where(self, worker: str) -> str:
        return host_of(self._spec_of[worker]) or "this host"

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionstart(self) -> Generator[None, object, object]:
        try:
            return (yield)
        except UsageError as error:
            problem = str(error)
        except _UNREACHABLE as error:
            waiting = [host_of(spec) or "this host" for spec in self._specs[len(self._spec_of) :]]
            where = waiting[0] if waiting else "a host of --px"
            problem = f"Cannot start a worker on {where}: {first_line(error)}"
        if manager := getattr(self._config.pluginmanager.getplugin("dsession"), "nodemanager", None):
            manager.teardown_nodes()
        self._config.pluginmanager.set_blocked("terminalreporter")  # it would say it a second time
        self._run.stop(problem)

    def pytest_xdist_setupnodes(self, specs: Sequence[execnet.XSpec]) -> None:
        self._specs = specs
        dsession = require_internals(self._config.pluginmanager.getplugin("dsession"))
        self._dsession = dsession
        if self._config.getoption("dist") == "each":
            raise UsageError("--dist each would give each check several results. Leave it out.")
        if any(host_of(spec) or spec.chdir or spec.python for spec in specs):
            self._arguments = self._arguments_there()
            dsession.nodemanager.roots = []  # xdist would copy pytest into each host's folder
        for spec in specs:
            spec.chdir = None if spec.chdir == _XDISTS_FOLDER else spec.chdir
        # xdist has no hook for either, and a host that is gone would end the run with an internal error.
        if dsession._max_worker_restart is None:
            dsession._max_worker_restart = _RESTARTS * len(specs)
        clone = dsession._clone_node
        dsession._clone_node = lambda node: self._replace(node, clone)

    def pytest_xdist_newgateway(self, gateway: execnet.Gateway) -> None:
        spec = gateway.spec
        index = next(index for index, known in enumerate(self._specs) if known is spec)
        place, workers = places([*map(host_of, self._specs)])[index]
        takes_gpu = self._run.options.device in (None, "cuda")  # cuda:N is the user's own choice
        folder = None if spec.chdir else str(self._invocation.dir)
        channel = gateway.remote_exec(machine)
        channel.send(dict(place=place, workers=workers, takes_gpu=takes_gpu, folder=folder, arguments=self._arguments))  # noqa: C408
        installation = channel.receive()
        channel.waitclose()
        self._spec_of[gateway.id] = spec
        if self.has_hosts:
            self._require_this_inferdiff(self.where(gateway.id), installation)
            self._config.invocation_params = replace(self._invocation, args=())
            gateway.spec = copy.copy(spec)
            gateway.spec.popen = None  # xdist gives a popen worker our sys.path, even on another host

    def pytest_configure_node(self) -> None:
        self._config.invocation_params = self._invocation

    def _arguments_there(self) -> list[str]:
        """pytest's arguments on another host."""
        if self._run.options.update_goldens:
            raise UsageError("--update-goldens would leave each golden on the host that ran it. Leave out --tx.")
        option = self._config.option
        named = []
        everything = getattr(option, "inferdiff", False) and self._config.args_source != pytest.Config.ArgsSource.ARGS
        for argument in [str(SUITES)] if everything else self._config.args:
            inner = within_suites(argument, self._invocation.dir)
            if inner is None:
                raise UsageError(f"Other hosts run only the suites, not {argument}. Pass --inferdiff and no path.")
            named.append(f"{machine.SUITES_THERE}/{inner}")
        if option.deselect or getattr(option, "lf", False):
            raise UsageError("--deselect and --last-failed do not reach other hosts. Select with -k or -m.")
        chosen = [f"{flag}={text}" for flag, text in (("-k", option.keyword), ("-m", option.markexpr)) if text]
        return [*named, *isolated(machine.SUITES_THERE), "-p", "xdist.plugin", *chosen]

    def _require_this_inferdiff(self, host: str, installation: dict[str, str]) -> None:
        if "lacks" in installation:
            raise UsageError(f"On {host}: {installation['python']} has no {installation['lacks']}. Install it there.")
        if installation["release"] != machine.release_of(_PACKAGE):
            raise UsageError(
                f"On {host}: the inferdiff in {installation['package']} is not the same as the one in {_PACKAGE} here. "
                "Install one release, or one commit, on every host."
            )

    def _replace(self, node: Any, clone: Callable[[Any], object]) -> None:
        node.gateway.spec = self._spec_of[node.gateway.id]
        try:
            clone(node)
        except (*_UNREACHABLE, UsageError) as error:
            self._config.invocation_params = self._invocation
            self._dsession.report_line(f"no new worker on {self.where(node.gateway.id)}: {first_line(error)}")
            self._on_loss()
