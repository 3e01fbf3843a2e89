"""The other side of ``check_process.py``: a pytest session that runs checks when its parent asks for them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytest

from inferdiff.core.processes.channel import Channel
from inferdiff.core.results import Result
from inferdiff.plugin import collection
from inferdiff.plugin.check_process import CheckFinished, CheckStarted, Planned, SessionEnded, Setup
from inferdiff.plugin.launch import launch
from inferdiff.plugin.session import Session
from inferdiff.runner.earlier import key_of


def serve(channel: Channel) -> None:
    with channel, contextlib.suppress(EOFError):  # the parent is gone
        session = launch(_ServingSession(channel.receive(), channel))
        channel.send(SessionEnded(session.error))


@dataclass
class _ChannelRelay:
    channel: Channel
    device_is_lost: Callable[[], bool]

    def plan(self, checks: list[dict[str, Any]]) -> None:
        self.channel.send(Planned(checks))

    def add(self, result: Result) -> None:
        self.channel.send(CheckFinished(result, self.device_is_lost()))


class _ServingSession(Session):
    def __init__(self, setup: Setup, channel: Channel) -> None:
        relay = _ChannelRelay(channel, device_is_lost=lambda: self._replacement is not None)
        super().__init__(setup.options, relay=relay, earlier=setup.earlier)
        self._job = setup.job
        self._channel = channel

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        if self._job is not None:
            wanted = set(map(key_of, self._job))
            items[:] = [item for item in items if collection.target_of(item) and _key(item) in wanted]
        super().pytest_collection_modifyitems(config, items)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:  # type: ignore[override]
        super().pytest_runtestloop(session)
        items = {_key(item): item for item in session.items if collection.target_of(item)}
        while items and (requested := self._channel.receive()) is not None:
            for check in requested:
                item = items[key_of(check)]
                self._channel.send(CheckStarted())
                item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        return True


def _key(item: pytest.Item) -> tuple[str, ...]:
    return key_of(collection.identity(item))
