"""Where an engine's adapter runs: in this process, or in a worker."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from typing import Any, cast

from inferdiff.core.errors import Crash, NotInstalled, NotRun
from inferdiff.core.interfaces import Reference
from inferdiff.engines.registry import CATALOG
from inferdiff.worker import environments
from inferdiff.worker.client import Worker


class Host:
    """A worker for one engine. Native engines always get one, because they can take their process down."""

    def __init__(self, engine: str, python: str | None, timeout: float, device: str = "cpu") -> None:
        self._spec = CATALOG[engine]
        self._chosen = python is not None
        # auto-gptq does not import beside the transformers that inferdiff needs.
        if python is None and not self._spec.third_party and (engine == "autogptq" or not is_importable(engine)):
            python = str(environments.found_for(engine, device) or sys.executable)
        self.worker = Worker(python or sys.executable, timeout, dict(self._spec.environment))

    def version(self) -> str:
        if self._spec.third_party:
            return self._spec.version
        return str(self.build("inferdiff.worker.probe:Release", self._spec.module).info)

    def build(self, factory: str, *arguments: Any, **keywords: Any) -> Any:
        if self._spec.third_party and factory == self._spec.adapter:
            keywords["name"] = self._spec.title
        with self.explaining():
            return self.worker.build(factory, *arguments, **keywords)

    def build_reference(self, factory: str, *arguments: Any, **keywords: Any) -> Reference:
        """A reference's death says nothing about the candidate, so it is ``NotRun``."""
        return cast(Reference, _Excused(_excused(self.build)(factory, *arguments, **keywords)))

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except NotInstalled as error:
            where = f" for {self.worker.python}" if self._chosen else ""
            if reason := environments.refused_by_the_loader(str(error)):
                raise NotRun(f"{self._spec.title} does not import{where}: {reason}") from error
            raise NotRun(f"{self._spec.title} is missing{where} ({error}): {self._spec.install}") from error


def is_importable(engine: str) -> bool:
    return importlib.util.find_spec(CATALOG[engine].module) is not None


class _Excused:
    def __init__(self, remote: Any) -> None:
        self._remote = remote
        self.info = remote.info

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return _excused(getattr(self._remote, method))


def _excused(call: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any, **keywords: Any) -> Any:
        try:
            return call(*arguments, **keywords)
        except Crash as crash:
            raise NotRun(f"the reference failed: {crash.reason}") from crash

    return run
