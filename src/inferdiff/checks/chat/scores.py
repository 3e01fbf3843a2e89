"""A chat's log-probabilities: against the reference, and against each other."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from inferdiff.checks.chat import unlisted
from inferdiff.checks.chat.output import UNDERFLOW
from inferdiff.checks.chat.traces import trace_of
from inferdiff.checks.chat.turn import Turn
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.responses import TokenLogprob
from inferdiff.core.trace import Floats, Trace
from inferdiff.judge import calibration
from inferdiff.judge.floor import log_softmax
from inferdiff.models.chat_spec import BROKEN, ChatSpec


def are_the_references(turn: Turn) -> bool:
    if not turn.has_a_reference or not turn.choice.logprobs:
        return False
    trace = trace_of(turn)
    if trace.logprobs is None:
        raise NotRun("the reply has more tokens than log-probabilities")
    try:
        turn.judge.equal_up_to_rounding([trace])
    except Finding as finding:
        if turn.origin:  # with the trace, a diagnosis can name the first wrong token
            finding.origin = replace(turn.origin, trace=trace, measure=finding.measure)
        raise
    _require_underflows_to_be_real(turn, trace)
    return True


def choices_are_the_references(turn: Turn) -> bool:
    """For a reply without log-probabilities, its text is compared instead."""
    if not turn.has_a_reference or turn.choice.logprobs:
        return False
    return unlisted.text_is_the_references(turn)


def _require_underflows_to_be_real(turn: Turn, trace: Trace) -> None:
    """A trace leaves out the top scores that have lost their digits. The reference must find them tiny too."""
    for at, step in enumerate(turn.choice.logprobs[: len(trace.tokens)]):
        for name, score in step.top:
            token = turn.output.id_of(name)
            if token is None or not score < UNDERFLOW:
                continue
            turn.server.info.require_known([token])
            rescored, _ = turn.judge.rescore(trace)
            expected = log_softmax(rescored.truth)[at, token]
            if expected > UNDERFLOW / 2:
                reason = f"At token {at + 1}, {turn.token_text(token)} has the log-probability {score:.4g}. "
                raise turn.finding("logprobs", f"{reason}The reference gives it {expected:.4g}.")


def agree_with_each_other(turn: Turn) -> bool:
    """A token has one log-probability and one text, wherever the reply lists it. This needs no reference."""
    for at, step in enumerate(turn.choice.logprobs):
        among_the_top = [score for name, score in step.top if name == step.token]
        if isinstance(step.token, int) and among_the_top and not _is_among(step.logprob, among_the_top):
            reason = f"Token {at + 1} has the log-probability {step.logprob:.4g}, and {among_the_top[0]:.4g} "
            raise turn.finding("logprobs", f"{reason}among its own top_logprobs.")
        token = _misspelled(step, turn.spec) if turn.spec and turn.spec.is_exact else None
        if token is not None:
            reason = f"At token {at + 1}, the log-probabilities list {turn.token_text(token)} as {step.texts[token]!r}."
            raise turn.finding("logprobs", reason)
        token = _with_other_bytes(step) if turn.traits.has_known_reply_fields else None
        if token is not None:
            reason = f"At token {at + 1}, the `token` and the `bytes` of {turn.token_text(token)} disagree."
            raise turn.finding("logprobs", reason)
    return False  # nothing here says that a score is right


def _is_among(score: float, scores: list[float]) -> bool:
    return bool(np.isclose(score, scores, rtol=0, atol=calibration.OWN_SCORES, equal_nan=True).any())


def _misspelled(step: TokenLogprob, spec: ChatSpec) -> int | None:
    """The first listed token whose text is not the model's.

    Control tokens and parts of characters have no agreed text. A token's text may follow text that was held back.
    """
    for token, text in step.texts.items():
        if not text or token in spec.control or not 0 <= token < len(spec.texts):
            continue
        expected = spec.texts[token]
        if BROKEN not in expected + text and not text.strip().endswith(expected.strip()):
            return token
    return None


def _with_other_bytes(step: TokenLogprob) -> int | None:
    """The first listed token whose bytes are not its text. The text of a part of a character is cut or replaced."""
    for token, spelling in step.spellings.items():
        decoded = spelling.decode(errors="replace")
        if BROKEN not in decoded and decoded != step.texts.get(token):
            return token
    return None


def allowed_between_requests(turn: Turn) -> Floats:
    """At each position of the reply, how far two requests' log-probabilities may differ by rounding."""
    _, floor = turn.judge.rescore(trace_of(turn))
    return 2 * floor.limit("token/worst") * floor.logprob
