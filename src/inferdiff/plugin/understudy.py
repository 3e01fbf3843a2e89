"""The successor's side: a session that runs one check each time that it is asked, until its device is lost too."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import pytest

from inferdiff.core.results import Result
from inferdiff.plugin import collection
from inferdiff.plugin.launch import launch
from inferdiff.plugin.session import Session
from inferdiff.runner.earlier import key_of


@dataclass
class _Pipe:
    connection: Connection
    is_spent: Callable[[], bool]

    def plan(self, checks: list[dict[str, Any]]) -> None:
        """The run has its own."""

    def add(self, result: Result) -> None:
        self.connection.send((result, self.is_spent()))


class _Understudy(Session):
    def __init__(self, connection: Connection) -> None:
        options, earlier, self._job = connection.recv()
        super().__init__(options, relay=_Pipe(connection, lambda: self._successor is not None), earlier=earlier)
        self._connection = connection

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        job = set(map(key_of, self._job))
        items[:] = [item for item in items if collection.target_of(item) and key_of(collection.identity(item)) in job]
        super().pytest_collection_modifyitems(config, items)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:  # type: ignore[override]
        super().pytest_runtestloop(session)
        items = {key_of(collection.identity(item)): item for item in session.items}
        with contextlib.suppress(EOFError, OSError):  # the run has ended
            while True:
                item = items[key_of(self._connection.recv())]
                item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        return True


def serve(pipe: int) -> None:
    with Connection(pipe) as connection:
        if error := launch(_Understudy(connection)).error:
            connection.send((error, True))
