"""Engines that keep their state between calls, as they do for users. The state suite drives them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from inferdiff.core.steps import Step
from inferdiff.core.trace import Trace

NEW_TOKENS = 4


class Session:
    """One live engine, with the calls that its ``EngineInfo.calls`` names.

    ``generate(prompt)`` and ``search(prompt, width)`` return traces. ``abandon(prompt)`` leaves a stream unfinished,
    ``fail(prompt)`` makes a call that must fail and swallows its error, ``set(name, value)`` changes one of
    ``EngineInfo.settings``, and ``reset()`` also puts those back to their first values.
    """

    def close(self) -> None:
        """Free what the garbage collector would not."""


@dataclass
class _Open:
    session: Session
    steps: list[Step]
    """Those that it has been asked to take, also if one was refused."""


class HasSessions:
    """The base of an engine that has sessions. They go by name, so that they can stay in a worker."""

    def new_session(self) -> Session:
        raise NotImplementedError

    def in_session(self, name: str, steps: Sequence[Step]) -> list[Trace]:
        """The traces of the last step. A new session takes all steps, unless this one has just taken the others."""
        sessions: dict[str, _Open] = vars(self).setdefault("_sessions", {})
        if steps and name in sessions and sessions[name].steps == list(steps[:-1]):
            sessions[name].steps = list(steps)
            return _take(sessions[name].session, steps[-1])
        if name in sessions:
            sessions.pop(name).session.close()
        sessions[name] = _Open(self.new_session(), list(steps))
        traces: list[Trace] = []
        for step in steps:
            traces = _take(sessions[name].session, step)
        return traces

    def end_sessions(self) -> None:
        for opened in vars(self).pop("_sessions", {}).values():
            opened.session.close()


def _take(session: Session, step: Step) -> list[Trace]:
    arguments = {key: value for key, value in step.items() if key != "call"}
    return getattr(session, step["call"])(**arguments) or []
