"""The run's side of a worker: start it, call objects in it, and report its death or hang as a crash."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from inferdiff.core.errors import HANG, KILLED, Crash, NotInstalled, NotRun
from inferdiff.core.failures import poisons
from inferdiff.core.processes.channel import Channel
from inferdiff.core.processes.child import Child
from inferdiff.worker.serve import APPLY

_PACKAGE = str(Path(__file__).parents[1] / "__init__.py")
_START_SECONDS = 120.0
"""Starting and loading may take this long, even where calls must be quicker."""

# Imports this one package by its path. Putting its parent on sys.path would bring along all of our site-packages.
_BOOT = """\
import importlib.util, sys
if sys.version_info < (3, 10):
    sys.exit("a worker needs Python 3.10 or later")
sys.path[:] = filter(None, sys.path)
spec = importlib.util.spec_from_file_location("inferdiff", sys.argv[1])
sys.modules["inferdiff"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["inferdiff"])
from inferdiff.worker.serve import serve
serve(int(sys.argv[2]))
"""


def apply_to(adapter: Any, function: str, *arguments: Any) -> Any:
    """Call ``module:function`` of this package's engines on an adapter, in whichever process that lives."""
    if hasattr(adapter, APPLY):  # only a proxy has every method
        return getattr(adapter, APPLY)(f"inferdiff.engines.{function}", *arguments)
    module, _, name = function.partition(":")
    return getattr(importlib.import_module(f"inferdiff.engines.{module}"), name)(adapter, *arguments)


class Worker:
    """A process that starts on first use, and again after each death. Use it from one thread."""

    def __init__(self, python: str | Path, timeout: float, environment: Mapping[str, str] | None = None) -> None:
        self._environment = environment or {}
        self.python = str(python)
        self._timeout = timeout
        self._process: _WorkerProcess | None = None
        self._keys = itertools.count()

    def build(self, factory: str, *arguments: Any, **keywords: Any) -> Any:
        """Call ``module:callable`` in the worker. The proxy that this returns has its methods and its ``info``."""
        proxy = _Proxy(self, next(self._keys), (factory, arguments, keywords))
        self._process_holding(proxy)
        return proxy

    def call(self, proxy: _Proxy, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        process = self._process_holding(proxy)
        return process.ask((proxy.key, method, arguments, keywords), f"in {method}", self._timeout)

    @contextlib.contextmanager
    def limited(self, seconds: float) -> Iterator[None]:
        """Give each call no longer than this."""
        usual = self._timeout
        self._timeout = min(usual, seconds)
        try:
            yield
        finally:
            self._timeout = usual

    def close(self) -> None:
        if self._process:
            self._process.kill()

    def _process_holding(self, proxy: _Proxy) -> _WorkerProcess:
        """A living process in which the proxy's object is built."""
        patience = max(self._timeout, _START_SECONDS)
        if self._process is None or not self._process.alive:
            self._process = _WorkerProcess(self.python, {**self._environment, **os.environ})
            try:
                self._process.ask(None, "at its start", patience)
            except Crash as crash:
                last_line = crash.details["stderr"].strip().rpartition("\n")[2] or crash.reason
                error = NotInstalled if "ModuleNotFoundError" in last_line else NotRun
                raise error(f"{self.python} cannot be a worker: {last_line}") from crash
        if proxy.key not in self._process.built:
            info = self._process.ask((proxy.key, *proxy.recipe), "while loading", patience)
            proxy.info = proxy.info or info  # the run may have added to it since the first build
            self._process.built.add(proxy.key)
        return self._process


class _Proxy:
    """An object in a worker. ``recipe`` is its factory with the arguments, to build it again after a death."""

    def __init__(self, worker: Worker, key: int, recipe: tuple[str, Any, Any]) -> None:
        self.worker = worker
        self.key = key
        self.recipe = recipe
        self.info: Any = None

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_"):
            raise AttributeError(method)
        return functools.partial(self.worker.call, self, method)


class _WorkerProcess:
    """One life of a worker. Its death or hang in a request is raised as a ``Crash``."""

    def __init__(self, python: str, environment: Mapping[str, str]) -> None:
        self.alive = True
        self.built: set[int] = set()
        """The keys of the objects that it holds."""
        self._channel, far_end = Channel.pair()
        command = [python, "-c", _BOOT, _PACKAGE, str(far_end.fileno())]
        with far_end:
            try:
                self._child = Child.start(command, environment=environment, pass_fds=[far_end.fileno()])
            except OSError as error:
                self._channel.close()
                raise NotRun(f"{python} cannot be a worker: {error.strerror}") from error

    def ask(self, request: Any, when: str, timeout: float) -> Any:
        """Without a request, wait for its greeting. ``when`` names the moment in a crash's reason."""
        deadline = time.monotonic() + timeout
        try:
            if request is not None:
                self._child.clear_output()
                self._channel.send(request, deadline)
            succeeded, reply = self._channel.receive(deadline)
        except TimeoutError:
            self._child.send_signal(signal.SIGUSR1)  # has it print where it is
            time.sleep(0.2)
            raise self._crash(HANG, f"gave no answer for {timeout:g} s {when}, and was stopped") from None
        except EOFError:
            raise self._crash(*self._cause_of_death(when)) from None
        except BaseException:  # Ctrl-C: the reply would be taken for that of the next call
            self.kill()
            raise
        if succeeded:
            return reply
        if isinstance(reply, Crash) and (printed := self._child.output()):
            reply.details["stderr"] = printed
        if poisons(reply):
            self.kill()
        raise reply

    def kill(self) -> None:
        self.alive = False
        self._child.kill()
        self._channel.close()

    def _cause_of_death(self, when: str) -> tuple[str, str]:
        """The kind of the crash, and the words for it."""
        ended = self._child.wait(5)
        if ended is None:
            return "crash:exit", f"closed its connection {when}"
        if ended.signal_name == "SIGKILL":
            return KILLED, f"was killed {when}, as happens when memory runs out"
        return f"crash:{ended.signal_name or 'exit'}", f"{ended} {when}"

    def _crash(self, kind: str, what: str) -> Crash:
        self.kill()
        crash = Crash(kind, f"The engine's process {what}.")
        crash.details["stderr"] = self._child.output()
        return crash
