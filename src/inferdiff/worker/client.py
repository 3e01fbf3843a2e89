"""The run's side of a worker."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from inferdiff.core.errors import HANG, KILLED, Crash, NotInstalled, NotRun
from inferdiff.core.failures import poisons
from inferdiff.worker import wire

_PACKAGE = str(Path(__file__).parents[1] / "__init__.py")
_STDERR_BYTES = 4000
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
serve(*map(int, sys.argv[2:]))
"""


def beside(adapter: Any, function: str, *arguments: Any) -> Any:
    """Call ``module:function`` of this package's engines on an adapter, in whichever process that lives."""
    if hasattr(adapter, wire.APPLY):  # only a stand-in has every method
        return getattr(adapter, wire.APPLY)(f"inferdiff.engines.{function}", *arguments)
    module, _, name = function.partition(":")
    return getattr(importlib.import_module(f"inferdiff.engines.{module}"), name)(adapter, *arguments)


class Worker:
    """A process that starts on first use, and again after each death. Use it from one thread."""

    def __init__(self, python: str | Path, timeout: float, environment: Mapping[str, str] | None = None) -> None:
        self._environment = environment or {}
        self.python = str(python)
        self._timeout = timeout
        self._process: _Process | None = None
        self._keys = itertools.count()

    def build(self, factory: str, *arguments: Any, **keywords: Any) -> Any:
        """Call ``module:callable`` in the worker. The stand-in that this returns has its methods and its ``info``."""
        remote = _Remote(self, next(self._keys), (factory, arguments, keywords))
        self._ready(remote)
        return remote

    def call(self, remote: _Remote, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        return self._ready(remote).ask((remote.key, method, arguments, keywords), f"in {method}", self._timeout)

    @contextlib.contextmanager
    def limited(self, seconds: float) -> Iterator[None]:
        """Give each call no longer than this."""
        usual, self._timeout = self._timeout, min(self._timeout, seconds)
        try:
            yield
        finally:
            self._timeout = usual

    def close(self) -> None:
        if self._process:
            self._process.kill()

    def _ready(self, remote: _Remote) -> _Process:
        patience = max(self._timeout, _START_SECONDS)
        if self._process is None or not self._process.alive:
            self._process = _Process(self.python, {**self._environment, **os.environ})
            try:
                self._process.ask(None, "at its start", patience)
            except Crash as crash:
                last = crash.details["stderr"].strip().rpartition("\n")[2] or crash.reason
                error = NotInstalled if "ModuleNotFoundError" in last else NotRun
                raise error(f"{self.python} cannot be a worker: {last}") from crash
        if remote.key not in self._process.built:
            info = self._process.ask((remote.key, *remote.recipe), "while loading", patience)
            remote.info = remote.info or info  # the run may have added to it since the first build
            self._process.built.add(remote.key)
        return self._process


class _Remote:
    def __init__(self, worker: Worker, key: int, recipe: tuple[str, Any, Any]) -> None:
        self.worker = worker
        self.key = key
        self.recipe = recipe
        self.info: Any = None

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_"):
            raise AttributeError(method)
        return functools.partial(self.worker.call, self, method)


class _Process:
    def __init__(self, python: str, environment: Mapping[str, str]) -> None:
        self.alive = True
        self.built: set[int] = set()
        self._output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 (closed by kill)
        (asked, self._requests), (self._replies, answers), (watched, self._lifeline) = os.pipe(), os.pipe(), os.pipe()
        theirs = (asked, answers, watched)
        os.set_blocking(self._requests, False)
        try:
            self._child = subprocess.Popen(
                [python, "-c", _BOOT, _PACKAGE, *map(str, theirs)],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env=environment,
                pass_fds=theirs,
                start_new_session=True,  # Ctrl-C is for the run, which then ends the worker and its children
            )
        except OSError as error:
            self._close_files()
            raise NotRun(f"{python} cannot be a worker: {error.strerror}") from error
        finally:
            for end in theirs:
                os.close(end)

    def ask(self, request: Any, when: str, timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        try:
            if request is not None:
                self._output.truncate(0)
                self._write(wire.encode(request), deadline)
            worked, value = wire.decode(functools.partial(self._read, deadline))
        except TimeoutError:
            self._child.send_signal(signal.SIGUSR1)  # has it print where it is
            time.sleep(0.2)
            raise self._death(HANG, f"gave no answer for {timeout:g} s {when}, and was stopped") from None
        except (EOFError, BrokenPipeError):
            raise self._death(*self._cause(when)) from None
        except BaseException:  # Ctrl-C: the reply would be taken for that of the next call
            self.kill()
            raise
        if worked:
            return value
        if isinstance(value, Crash) and (printed := self._printed()):
            value.details["stderr"] = printed
        if poisons(value):
            self.kill()
        raise value

    def kill(self) -> None:
        if self.alive:
            self.alive = False
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.wait()
            self._close_files()

    def _close_files(self) -> None:
        for end in (self._requests, self._replies, self._lifeline):
            os.close(end)
        self._output.close()

    def _cause(self, when: str) -> tuple[str, str]:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(5)
        code = self._child.returncode
        if code is None or code >= 0:
            return "crash:exit", f"exited with code {code} {when}"
        if -code == signal.SIGKILL:
            return KILLED, f"was killed {when}, as happens when memory runs out"
        name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
        return f"crash:{name}", f"died of {name} ({signal.strsignal(-code)}) {when}"

    def _death(self, kind: str, what: str) -> Crash:
        crash = Crash(kind, f"The engine's process {what}.")
        crash.details["stderr"] = self._printed()
        self.kill()
        return crash

    def _printed(self) -> str:
        """The start and the end of what the worker printed during this call."""
        file, half = self._output.fileno(), _STDERR_BYTES // 2
        size = os.fstat(file).st_size
        spans = [(0, size)] if size <= _STDERR_BYTES else [(0, half), (size - half, half)]
        return "\n[...]\n".join(os.pread(file, count, start).decode(errors="replace") for start, count in spans)

    def _write(self, data: bytes, deadline: float) -> None:
        rest = memoryview(data)
        while rest:
            _wait(self._requests, select.POLLOUT, deadline)
            rest = rest[os.write(self._requests, rest) :]

    def _read(self, deadline: float, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            _wait(self._replies, select.POLLIN, deadline)
            if not (part := os.read(self._replies, min(size - len(data), 1 << 20))):
                raise EOFError
            data += part
        return data


def _wait(pipe: int, event: int, deadline: float) -> None:
    poll = select.poll()
    poll.register(pipe, event)
    while not poll.poll(1000 * min(max(deadline - time.monotonic(), 0), 60)):
        if time.monotonic() >= deadline:
            raise TimeoutError
