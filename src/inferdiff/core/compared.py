"""The record that something was compared. Verdicts, exit codes, coverage and the headline are computed from these."""

from __future__ import annotations

from enum import StrEnum
from typing import Any, TypedDict

MIN_POSITIONS = 8
"""A median needs this many positions, and so does a verdict on the model's output."""


class Aspect(StrEnum):
    """What was compared. Each value is stored in results, and reads as a plural after a count."""

    SCORES = "positions"
    """Logits or log-probabilities."""
    TOKENS = "chosen tokens"
    """The tokens that a search chose, or a server that gives no scores."""
    LOSS = "positions of loss"
    FLOAT32_SCORES = "positions in float32"
    """Scores in float32 test a file's weights, and say nothing of the dtype under test."""
    SAMPLER = "sampler steps"
    REPLIES = "replies"
    CALLS = "results of calls"
    CONSTRAINED = "constrained outputs"
    IDS = "encoded texts"
    TEXT = "decoded texts"
    TEMPLATE = "rendered conversations"
    SETTINGS = "settings"
    WEIGHTS = "tensors"


class Against(StrEnum):
    """What the engine's output was compared with."""

    MODEL = "the reference model"
    ORIGINAL = "the model's own files"
    BASELINE = "the baseline"
    PLAIN_RUN = "the engine's plain run"
    LOSSLESS_RUN = "the same command without its lossy flags"
    ITSELF = "the engine itself"
    SENSE = "plain sense"
    REQUEST = "the request"


OUTPUT = (Aspect.SCORES, Aspect.TOKENS)
"""Only these show that an engine computes the right model. A sampler or a parser can be right on wrong scores."""
BY_POSITION = (*OUTPUT, Aspect.LOSS, Aspect.FLOAT32_SCORES, Aspect.SAMPLER)


class Compared(TypedDict):
    """One record, as a result stores it. A later release may add aspects and references."""

    what: str
    against: str
    count: int


def counted(count: int, what: str) -> str:
    """A count with its aspect, as in "1,200 positions"."""
    return f"{count:,} {what}" if count != 1 else f"1 of the {what}"


def is_a_record(stored: Any) -> bool:
    fields = {"what": str, "against": str, "count": int}
    return isinstance(stored, dict) and all(isinstance(stored.get(name), kind) for name, kind in fields.items())
