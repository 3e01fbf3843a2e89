"""The log-probabilities of a streamed reply, against those of the whole reply to the same request."""

from __future__ import annotations

import math
from collections.abc import Iterator

from inferdiff.checks.chat import scores
from inferdiff.checks.chat.output import UNDERFLOW
from inferdiff.checks.chat.turn import Turn
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.responses import TokenLogprob
from inferdiff.judge import calibration

IN_STREAMING = "The fault is in streaming."


def differences(whole: Turn, streamed: Turn) -> Iterator[Finding]:
    """A stream need not list the tokens that a parser holds back. Those that it lists have the whole reply's scores."""
    expected = whole.choice.logprobs
    actual = streamed.choice.logprobs
    if bool(expected) != bool(actual):
        if whole.choice.content.strip() and not whole.choice.reasoning:
            yield _missing_on_one_side(whole, streamed)
        return
    at = _first_unmatched(actual, expected, calibration.OWN_SCORES)
    if at is not None:
        allowed = _allowed_by_rounding(whole)
        at = _first_unmatched(actual, expected, allowed)
        if at is None and math.isinf(allowed):
            return
    if at is not None:
        step = actual[at]
        top = ", ".join(f"{name!r}: {score:.4g}" for name, score in step.top)
        reason = (
            f"Streamed, token {at + 1} is {step.token!r}, with the log-probability {step.logprob:.4g} and the "
            f"top_logprobs {{{top}}}. The whole reply has no token with those scores there."
        )
        yield streamed.finding("logprobs", reason, hint=IN_STREAMING)
    elif actual:
        whole.judge.evidence.paths["logprobs"] = None


def _missing_on_one_side(whole: Turn, streamed: Turn) -> Finding:
    if whole.choice.logprobs:
        reason = "A whole reply has the log-probabilities that it asked for, and a streamed one has none."
        return streamed.finding("logprobs", reason, streamed.wrong_field("names"))
    reason = "A streamed reply has the log-probabilities that it asked for, and a whole one has none."
    finding = whole.finding("logprobs", reason, whole.wrong_field("names"))
    finding.origin = streamed.origin  # only the promise of a streamed call compares the two
    return finding


def _allowed_by_rounding(turn: Turn) -> float:
    """Without a reference there is no floor, and only the tokens are compared."""
    try:
        return float(scores.allowed_between_requests(turn).max())
    except NotRun:
        # A recording takes any difference for too large, and so has the further requests that one would lead to.
        return 0.0 if turn.judge.subject.deferral.is_recording else math.inf


def _first_unmatched(actual: list[TokenLogprob], expected: list[TokenLogprob], allowed: float) -> int | None:
    """The position of the first step of ``actual`` that ``expected`` does not have, in the same order."""
    remaining = iter(expected)
    for at, step in enumerate(actual):
        if not any(_is_same_step(step, other, allowed) for other in remaining):
            return at
    return None


def _is_same_step(step: TokenLogprob, other: TokenLogprob, allowed: float) -> bool:
    def is_close(one: float, another: float) -> bool:
        return abs(max(one, UNDERFLOW) - max(another, UNDERFLOW)) <= allowed

    if step.token != other.token or len(step.top) != len(other.top) or not is_close(step.logprob, other.logprob):
        return False
    if any(text.strip() != other.texts.get(token, text).strip() for token, text in step.texts.items()):
        return False
    for (name, score), (_, at_same_rank) in zip(step.top, other.top, strict=True):
        # Tokens that are nearly tied may swap ranks, and the last may swap with one that is not listed.
        elsewhere = [value for other_name, value in other.top if other_name == name] or [other.top[-1][1]]
        if not is_close(score, at_same_rank) or not any(is_close(score, value) for value in elsewhere):
            return False
    return True
