"""Where an engine's adapter runs: in this process, or in a worker."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, cast

from inferdiff.core.errors import Crash, NotInstalled, NotRun
from inferdiff.core.interfaces import Reference
from inferdiff.worker import environments
from inferdiff.worker.client import Worker


class Host:
    """A worker for one engine. Native engines always get one, because they can take their process down."""

    def __init__(self, worker: Worker, title: str, install: str, *, chosen: bool) -> None:
        """``chosen`` says whether the user named the worker's interpreter."""
        self.worker = worker
        self.exits = contextlib.ExitStack()
        """What else ends with it, such as a server."""
        self._title = title
        self._install = install
        self._where = f" for {worker.python}" if chosen else ""

    def close(self) -> None:
        self.worker.close()
        self.exits.close()

    def version(self, module: str) -> str:
        return str(self.build("inferdiff.worker.probe:Release", module).info)

    def build(self, factory: str, *arguments: Any, **keywords: Any) -> Any:
        with self.explaining():
            return self.worker.build(factory, *arguments, **keywords)

    def build_reference(self, factory: str, *arguments: Any, **keywords: Any) -> Reference:
        """Build a reference in the worker. Its crashes say nothing about the candidate, so they become ``NotRun``."""
        remote = _crash_as_not_run(self.build)(factory, *arguments, **keywords)
        return cast(Reference, _RemoteReference(remote))

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn a failed import within the body into a ``NotRun`` that says how to install the engine."""
        try:
            yield
        except NotInstalled as error:
            if reason := environments.refused_by_the_loader(str(error)):
                raise NotRun(f"{self._title} does not import{self._where}: {reason}") from error
            raise NotRun(f"{self._title} is missing{self._where} ({error}): {self._install}") from error


class _RemoteReference:
    def __init__(self, remote: Any) -> None:
        self._remote = remote
        self.info = remote.info

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return _crash_as_not_run(getattr(self._remote, method))


def _crash_as_not_run(call: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any, **keywords: Any) -> Any:
        try:
            return call(*arguments, **keywords)
        except Crash as crash:
            raise NotRun(f"the reference failed: {crash.reason}") from crash

    return run
