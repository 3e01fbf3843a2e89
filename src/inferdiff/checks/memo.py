"""Load a thing once, and remember it, or else why it cannot be had."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from inferdiff.core.errors import Crash, NotRun, OutOfReads, Postponed

T = TypeVar("T")


class Memo:
    def __init__(self, misses: Callable[[], int] = int) -> None:
        """``misses`` counts the passes that a streamed reference has not given. What lacked one is not remembered."""
        self._misses = misses
        self._loaded: dict[Hashable, Any] = {}
        self._failed: dict[Hashable, NotRun] = {}

    def get(self, key: Hashable, load: Callable[[], T]) -> T:
        """What ``load`` returned when this key was first asked for. If it raised ``NotRun``, so does each later call.

        A crash is raised once, and is a ``NotRun`` afterwards. So a crash while loading is one finding, not many.
        """
        if key not in self._loaded and key not in self._failed:
            misses = self._misses()
            try:
                value = load()
                if self._misses() > misses:
                    return value
                self._loaded[key] = value
            except (Postponed, OutOfReads):
                raise
            except NotRun as reason:
                self._failed[key] = _without_frames(reason)
            except Crash:
                self._failed[key] = NotRun("the engine crashed while loading the model")
                raise
        if key in self._failed:
            raise _without_frames(self._failed[key])
        loaded: T = self._loaded[key]
        return loaded

    def clear(self) -> None:
        self._loaded.clear()
        self._failed.clear()


def _without_frames(reason: NotRun) -> NotRun:
    """A copy that has no traceback, whose frames would keep a model in memory."""
    return type(reason)(str(reason))
