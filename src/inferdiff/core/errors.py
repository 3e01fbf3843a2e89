"""The ways in which a check can end without passing."""

from __future__ import annotations

from typing import Any


class UsageError(Exception):
    """The user's arguments or files are wrong. The message names the cause, and the run ends with exit code 2."""


class NotRun(Exception):
    """The path under test could not run, or gave no evidence. Never a pass."""


class NotApplicable(NotRun):
    """The model has no such path, so leaving it out is no gap in coverage."""


class NotInstalled(NotRun):
    """The engine's package cannot be imported."""


class Finding(Exception):
    """The engine broke a promise."""

    verdict = "diverged"

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind
        """What was wrong, as a stable word. Findings of one check and kind are shown together."""
        self.reason = reason
        self.hint: str | None = None
        self.input: dict[str, Any] | None = None
        self.details: dict[str, Any] = {}
        self.scene: Any = None
        """A ``diagnose.calls.Scene``, if the finding came from a call of the engine."""
        self.diagnosis: dict[str, Any] = {}


class Crash(Finding):
    """The engine raised an error, died or hung on an input that it should accept."""

    verdict = "crashed"


HANG, KILLED, DIED, POISONED = "crash:timeout", "crash:SIGKILL", "crash:died", "crash:device"
FATAL = (HANG, KILLED, DIED, POISONED)
"""Kinds of crash that end their check: they are too costly to provoke again, or leave no server or device to ask."""


def first_line(error: BaseException) -> str:
    """Describe an exception in one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
