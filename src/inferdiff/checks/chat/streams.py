"""A streamed reply against the whole reply to the same request."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from inferdiff.checks.case_space import Case
from inferdiff.checks.chat import calls, conversations, parsing, scores
from inferdiff.checks.chat.call_text import canonical, object_in
from inferdiff.checks.chat.conversations import Conversations
from inferdiff.checks.chat.turn import UNDERFLOW, Turn
from inferdiff.checks.subject import Judge
from inferdiff.core.chat import Ask
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.responses import TokenLogprob
from inferdiff.inputs import chats
from inferdiff.judge import calibration
from inferdiff.models.chat_spec import BROKEN

_FIELDS = {
    "content": ("reply-text", "content"),
    "reasoning": ("parsed-reply", "reasoning"),
    "calls": ("parsed-reply", "list of calls"),
    "finish": ("stop", "finish reason"),
    "prompt_tokens": ("usage", "count of the prompt's tokens"),
    "new_tokens": ("usage", "count of new tokens"),
    "total_tokens": ("usage", "count of all tokens"),
}
"""Each with the kind of its finding, and its name in a sentence."""
_OUTPUT = ("content", "reasoning", "calls")
_HINT = "The fault is in streaming."


def streams_about(judge: Judge, topic: str) -> Streams:
    """The suite's question on a topic. The user's own requests join the one on text, or on tools if they have any."""
    own = conversations.own_cases(judge)
    if topic == "tools":
        conversations.require_tools(judge)
        question: Case = {"messages": [chats.FOR_A_TOOL], "tools": chats.TOOLS}
        return Streams(judge, [question, *(case for case in own if "tools" in case)])
    if topic == "reasoning":
        return Streams(judge, [{"messages": [chats.FOR_REASONING]}])
    return Streams(judge, [{"messages": [chats.FOR_JSON]}, *(case for case in own if "tools" not in case)])


class Streams(Conversations):
    _without_a_call: Turn | None = None
    """The reply to the suite's own request for a call, if it has none."""

    def run(self, case: Case) -> Iterator[Finding]:
        evidence = self._judge.evidence
        whole, streamed = _repeatable_pair(self._judge, self._ask(case))
        yield from _differences(whole, streamed)
        parsing.fields(streamed)
        scores.agree_with_each_other(streamed)
        compared = [field for field, value in _values(whole).items() if value and field in _OUTPUT]
        if case["messages"] == [chats.FOR_A_TOOL] and not calls.has_a_call(whole):
            self._without_a_call = whole
        elif not compared:
            raise NotRun("the reply has no content, reasoning or finished call to compare")
        if compared:
            evidence.record(Aspect.REPLIES, Against.ITSELF)
            evidence.paths |= dict.fromkeys(compared)

    def conclude(self) -> None:
        evidence = self._judge.evidence
        if self._without_a_call and "calls" not in evidence.paths:
            calls.report_no_call(self._without_a_call)
        count = evidence.count(Aspect.REPLIES)
        fields = ", ".join(name for name in (*_OUTPUT, "logprobs") if name in evidence.paths)
        evidence.summary = f"In {count:,} of {evidence.cases:,} requests, the stream has the whole reply's {fields}."


def _repeatable_pair(judge: Judge, ask: Ask) -> tuple[Turn, Turn]:
    """Under load a tie may fall otherwise in each request, so a difference counts only if each side repeats itself."""
    whole = Turn(judge, ask)
    if BROKEN in whole.said.rstrip(BROKEN):
        raise NotRun("the model generates bytes that are no character")
    top = 0 if "tools" in ask.more else whole.ask.top  # llama-server refuses logprobs in a stream with tools
    streamed = Turn(judge, replace(ask, more={**ask.more, "stream": True}, top=top))
    if not any(_differences(whole, streamed)):
        return whole, streamed
    second, third = ((Turn(judge, whole.ask), Turn(judge, streamed.ask)) for _ in range(2))
    for one, other in zip(second, third, strict=True):
        if _values(one) != _values(other) or one.response.observed("names") != other.response.observed("names"):
            raise NotRun("the server's greedy reply is not the same twice")
    return third


def _values(turn: Turn) -> dict[str, Any]:
    """The fields that must be equal. Parsers differ on a call that is cut off, and on the text around it."""
    choice = turn.choice
    values = {field: turn.response.observed(field) for field in _FIELDS}
    values["content"], values["reasoning"] = parsing.trimmed(choice.content), parsing.trimmed(choice.reasoning)
    values["calls"] = [[call.name, _parsed(call.arguments)] for call in choice.tool_calls]
    if choice.finish == "length" and "tools" in turn.ask.more:
        del values["content"], values["calls"]
    if turn.server.traits.has_known_reply_fields:
        return values
    return {field: value for field, value in values.items() if value is not None}  # it may give a stream no usage


def _parsed(arguments: str) -> str:
    """The layout of JSON may differ, and none of its values."""
    values = object_in(arguments)
    return arguments if values is None else canonical(values)


def _differences(whole: Turn, streamed: Turn) -> Iterator[Finding]:
    expected, actual = _values(whole), _values(streamed)
    fields = [field for field in expected if field in actual and actual[field] != expected[field]]
    if not fields:
        fields = [field for field in ("content", "reasoning") if _differs_in_space(whole, streamed, field)]
    for field in fields:
        kind, name = _FIELDS[field]
        wrong, right = streamed.response.observed(field), whole.response.observed(field)
        reason = f"Streamed, the {name} is {_shown(wrong)}. In a whole reply it is {_shown(right)}."
        yield streamed.finding(kind, reason, _HINT, field=field, wrong=wrong)
    if not fields and streamed.ask.top:
        yield from _differences_in_logprobs(whole, streamed)


def _shown(value: object) -> str:
    return "missing" if value is None else repr(value)


def _differs_in_space(whole: Turn, streamed: Turn, field: str) -> bool:
    """Parsers differ on the white space around what they take out. None may add any, or touch a plain reply."""
    expected, actual = getattr(whole.choice, field), getattr(streamed.choice, field)
    if actual == expected or field not in _values(whole):
        return False
    is_plain = "tools" not in whole.ask.more and whole.raw == whole.choice.content and whole.choice.finish == "stop"
    return is_plain or parsing.has_added_space(actual, whole)


def _differences_in_logprobs(whole: Turn, streamed: Turn) -> Iterator[Finding]:
    """A stream need not list the tokens that a parser holds back. Those that it lists have the whole reply's scores."""
    expected, actual = whole.choice.logprobs, streamed.choice.logprobs
    if bool(expected) != bool(actual):
        if whole.choice.content.strip() and not whole.choice.reasoning:
            has, lacks = ("A whole reply", "a streamed one") if expected else ("A streamed reply", "a whole one")
            reason = f"{has} has the log-probabilities that it asked for, and {lacks} has none."
            yield (streamed if expected else whole).finding("logprobs", reason, field="names", wrong=[])
        return
    at = _first_unmatched(actual, expected, calibration.OWN_SCORES)
    if at is not None:
        allowed = _allowed_by_rounding(whole)
        at = _first_unmatched(actual, expected, allowed)
        if at is None and math.isinf(allowed):
            return
    if at is not None:
        step = actual[at]
        reason = f"Streamed, token {at + 1} is {step.token!r}, with the log-probability {step.logprob:.4g} and the "
        top = ", ".join(f"{name!r}: {score:.4g}" for name, score in step.top)
        reason += f"top_logprobs {{{top}}}. The whole reply has no token with those scores there."
        yield streamed.finding("logprobs", reason, _HINT)
    elif actual:
        whole.judge.evidence.paths["logprobs"] = None


def _allowed_by_rounding(turn: Turn) -> float:
    """Without a reference there is no floor, and only the tokens are compared."""
    try:
        return float(scores.allowed_between_requests(turn).max())
    except NotRun:
        return math.inf


def _first_unmatched(actual: list[TokenLogprob], expected: list[TokenLogprob], allowed: float) -> int | None:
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
