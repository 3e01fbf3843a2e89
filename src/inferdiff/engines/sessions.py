"""Engines that keep their state between calls, as they do for users. The state suite drives them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from inferdiff.core.trace import Trace

Step = Mapping[str, Any]
"""``call`` names a method of a session, and the rest are its arguments."""
NEW_TOKENS = 4


class Session:
    """One live engine, with the calls that its ``EngineInfo.calls`` names.

    ``generate(prompt)`` and ``search(prompt, width)`` return traces. ``abandon(prompt)`` leaves a stream unfinished,
    ``fail(prompt)`` makes a call that must fail and swallows its error, ``set(name, value)`` changes one of
    ``EngineInfo.settings``, and ``reset()`` also puts those back to their first values.
    """

    def close(self) -> None:
        """Free what the garbage collector would not."""


class HasSessions:
    """Sessions go by name, so that they can stay in a worker."""

    _sessions: dict[str, Session]

    def new_session(self) -> Session:
        raise NotImplementedError

    def renew(self, name: str) -> None:
        sessions = vars(self).setdefault("_sessions", {})
        if name in sessions:
            sessions.pop(name).close()
        sessions[name] = self.new_session()

    def act(self, name: str, step: Step) -> list[Trace]:
        arguments = {key: value for key, value in step.items() if key != "call"}
        return getattr(self._sessions[name], step["call"])(**arguments) or []

    def end_sessions(self) -> None:
        for session in vars(self).pop("_sessions", {}).values():
            session.close()
