"""Scores that another program has computed and written to a file, such as the rollouts of a trainer."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol

from inferdiff.core.trace import Floats, Ints, Trace


@dataclass(frozen=True, eq=False)
class Record(Trace):
    """One sequence of a file of scores."""

    where: str = ""
    """Its place in the file, for messages."""
    number: int = 0
    """Which of the file's sequences it is, from 1."""
    kept: Ints | None = None
    """The positions that have a score of the model's. A tool's output and padding have none."""
    listed: tuple[Ints, Ints, Floats] | None = None
    """The position, id and log-probability of every token that the file lists, of which ``top`` holds only some."""


@dataclass
class Contents:
    """The counts of what a file holds, so that a result can say what was left out."""

    sequences: int = 0
    without_scores: int = 0
    """Sequences that are empty, or all masked or null."""
    scores: int = 0
    nulls: int = 0
    """Tokens that the model wrote, and that have no score."""
    masked: int = 0
    unread: dict[str, None] = field(default_factory=dict)
    """The fields with log-probabilities that cannot be judged."""


@dataclass(frozen=True)
class RecordedScores:
    records: list[Record]
    """The sequences that have at least one score."""
    contents: Contents


class HasRecordedScores(Protocol):
    """An engine with the capability ``records``. It takes no call, and only gives what its file holds."""

    def recorded_scores(self) -> RecordedScores: ...
