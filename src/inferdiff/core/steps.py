"""The steps of a session, in which an engine keeps its state between calls as it does for users."""

from __future__ import annotations

from typing import Any, TypedDict


class _Named(TypedDict):
    call: str
    """A method of ``engines.sessions.Session``."""


class Step(_Named, total=False):
    """One call in a session. The keys other than ``call`` are the arguments of that method."""

    prompt: list[int]
    width: int
    name: str
    value: Any
