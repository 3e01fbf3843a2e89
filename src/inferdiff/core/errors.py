"""The ways in which a check can end without passing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from inferdiff.core.measure import Measure

if TYPE_CHECKING:  # it needs Python 3.11, and a worker may have 3.10
    from inferdiff.core.launch import Launch


class UsageError(Exception):
    """The user's arguments or files are wrong. The message names the cause, and the run ends with exit code 2."""


class NotRun(Exception):
    """The path under test could not run, or gave no evidence. Never a pass."""


class NoTime(NotRun):
    """``--minutes`` left no time for a check."""


class Undecided(NotRun):
    """Something looks wrong, and time ran out before there was enough evidence. Such a run cannot be green."""

    @classmethod
    def of_size(cls, multiple: float) -> Undecided:
        return cls(
            f"the error is {multiple:.1f} times the noise floor, which healthy runs do not reach, and --minutes left "
            "no time to decide whether it is a fault"
        )


class Postponed(NotRun):
    """A streamed reference will run this pass in its next sweep. The check then runs again, so no result says this."""


class OutOfReads(NotRun):
    """A diagnosis has had its share of the sweeps of a streamed reference."""


class NotApplicable(NotRun):
    """The model has no such path, so leaving it out is no gap in coverage."""


class NoOutput(NotRun):
    """This one prompt gave nothing to compare. Another may."""


class Refused(NotRun):
    """A server says that it does not take this request."""


class DidNotStart(NotRun):
    """A server's command ended, or never answered. The message has the server's own error."""


class NotInstalled(NotRun):
    """The engine's package cannot be imported."""


@dataclass(frozen=True)
class Breach:
    """A broken rule: the stable word that code goes by, and the sentence that people read."""

    tag: str
    sentence: str

    def __str__(self) -> str:
        return self.sentence


@dataclass(frozen=True)
class ExpectedOutput:
    """What a right engine gives for the prompt of a call that went wrong, as JSON data."""

    output: Any
    tolerance: float | None = None
    """How far each number may be from it. Without a tolerance, the output must be equal."""


class Finding(Exception):
    """The engine broke a promise. Code goes by its fields, and never by the words of ``reason`` or ``hint``."""

    verdict = "diverged"

    def __init__(self, kind: str, what: Measure | Breach | str, label: str = "") -> None:
        """``kind`` is a stable word for ``what`` was wrong. ``label`` names the beam or sequence."""
        super().__init__(kind, what)
        self.kind = kind
        self.measure = what if isinstance(what, Measure) else None
        self.rule = what.tag if isinstance(what, Breach) else None
        self.tags: set[str] = set()
        if not isinstance(what, str) and what.tag:
            self.tags.add(what.tag)
        self.reason = f"{label}{what}"
        self.cause: Literal["feature", "deeper", "both"] | None = None
        """Whether the same input is right without the feature under test, is wrong alike, or is wrong otherwise."""
        self.hint: str | None = None
        self.input: dict[str, Any] | None = None
        self.details: dict[str, Any] = {}
        self.origin: Any = None
        """A ``core.recorder.Origin``, if the finding came from a call of the engine."""
        self.diagnosis: dict[str, Any] = {}
        self.expected_output: ExpectedOutput | None = None
        """Set it, and the finding's script compares the output of its call with it."""
        self.launch: Launch | None = None
        """The command under which it showed, if inferdiff has started the server."""
        self.under_other_commands: list[Finding] = []
        """The same fault, as the search for its flags saw it."""

    def remark(self, tag: str, sentence: str) -> None:
        """Add a tag, and its sentence to the end of the reason."""
        self.tags.add(tag)
        self.reason += f" {sentence}"

    def __str__(self) -> str:
        return self.reason


class Crash(Finding):
    """The engine raised an error, died or hung on an input that it should accept."""

    verdict = "crashed"


IN_THE_SCORES = ("scores", "beam-score", "choice")
"""Kinds of divergence in which the engine's numbers are not the reference's."""
HANG = "crash:timeout"
KILLED = "crash:SIGKILL"
DIED = "crash:died"
POISONED = "crash:device"
FATAL = (HANG, KILLED, DIED, POISONED)
"""Kinds of crash that end their check: they are too costly to provoke again, or leave no server or device to ask."""


def first_line(error: BaseException) -> str:
    """Describe an exception in one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
