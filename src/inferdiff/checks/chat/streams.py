"""A streamed reply against the whole reply to the same request."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from inferdiff.checks.case_space import Case
from inferdiff.checks.chat import conversations, parsing, scores, streamed_logprobs, tool_calls
from inferdiff.checks.chat.call_text import canonical, object_in
from inferdiff.checks.chat.conversations import Conversations
from inferdiff.checks.chat.turn import Turn, send
from inferdiff.checks.judge import Judge
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.serving import TOP
from inferdiff.inputs import chats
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
"""The fields that must be equal, each with the kind of its finding and its name in a sentence."""
_OUTPUT = ("content", "reasoning", "calls")
_NOTHING_TO_COMPARE = "the reply has no content, reasoning or finished call to compare"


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
    """Conversations that are each sent twice: for a whole reply, and for a stream."""

    _without_a_call: Turn | None = None
    """The reply to the suite's own request for a call, if it has none."""

    def run(self, case: Case) -> Iterator[Finding]:
        whole = send(self._judge, self._call_for(case))
        _require_whole_characters(whole)
        # llama-server refuses logprobs in a stream with tools.
        top_logprobs = 0 if whole.call.tools else whole.call.settings.top_logprobs
        streamed = send(self._judge, whole.call.changed(stream=True, top_logprobs=top_logprobs))
        whole, streamed = _repeatable(whole, streamed)
        yield from _findings(whole, streamed)
        if case["messages"] == [chats.FOR_A_TOOL] and not tool_calls.has_a_call(whole):
            self._without_a_call = whole
        elif not _output_fields(whole):
            raise NotRun(_NOTHING_TO_COMPARE)

    def conclude(self) -> None:
        evidence = self._judge.evidence
        if self._without_a_call and "calls" not in evidence.paths:
            tool_calls.report_no_call(self._without_a_call)
        count = evidence.count(Aspect.REPLIES)
        fields = ", ".join(name for name in (*_OUTPUT, "logprobs") if name in evidence.paths)
        evidence.summary = f"In {count:,} of {evidence.cases:,} requests, the stream has the whole reply's {fields}."


def equals_the_whole_reply(streamed: Turn) -> Iterator[Finding]:
    """For one request that is streamed."""
    call = streamed.call
    top_logprobs = TOP if call.tools else call.settings.top_logprobs
    whole = send(streamed.judge, call.changed(stream=False, top_logprobs=top_logprobs))
    _require_whole_characters(whole)
    whole, streamed = _repeatable(whole, streamed)
    yield from _findings(whole, streamed)
    if not _output_fields(whole):
        raise NotRun(_NOTHING_TO_COMPARE)


def _require_whole_characters(whole: Turn) -> None:
    if BROKEN in whole.output.parsed_text.rstrip(BROKEN):
        raise NotRun("the model generates bytes that are no character")


def _repeatable(whole: Turn, streamed: Turn) -> tuple[Turn, Turn]:
    """The pair to judge. Under load a tie may fall otherwise, so a difference counts only if each side repeats."""
    if not any(_differences(whole, streamed)):
        return whole, streamed
    second = send(whole.judge, whole.call), send(whole.judge, streamed.call)
    third = send(whole.judge, whole.call), send(whole.judge, streamed.call)
    for one, other in zip(second, third, strict=True):
        if _values(one) != _values(other) or one.response.observed("names") != other.response.observed("names"):
            raise NotRun("the server's greedy reply is not the same twice")
    return third


def _findings(whole: Turn, streamed: Turn) -> Iterator[Finding]:
    yield from _differences(whole, streamed)
    parsing.fields_are_valid(streamed)
    scores.agree_with_each_other(streamed)
    if compared := _output_fields(whole):
        whole.judge.evidence.record(Aspect.REPLIES, Against.ITSELF)
        whole.judge.evidence.paths |= dict.fromkeys(compared)


def _output_fields(turn: Turn) -> list[str]:
    """The fields that hold any of the model's output, and can be compared."""
    return [field for field, value in _values(turn).items() if value and field in _OUTPUT]


def _values(turn: Turn) -> dict[str, Any]:
    """The fields that must be equal. Parsers differ on a call that is cut off, and on the text around it."""
    choice = turn.choice
    values = {field: turn.response.observed(field) for field in _FIELDS}
    values["content"] = parsing.trimmed(choice.content)
    values["reasoning"] = parsing.trimmed(choice.reasoning)
    values["calls"] = [[call.name, _without_layout(call.arguments)] for call in choice.tool_calls]
    if choice.finish == "length" and turn.call.tools:
        del values["content"], values["calls"]
    if turn.traits.has_known_reply_fields:
        return values
    return {field: value for field, value in values.items() if value is not None}  # it may give a stream no usage


def _without_layout(arguments: str) -> str:
    """The layout of JSON may differ, and none of its values."""
    values = object_in(arguments)
    return arguments if values is None else canonical(values)


def _differences(whole: Turn, streamed: Turn) -> Iterator[Finding]:
    expected = _values(whole)
    actual = _values(streamed)
    fields = [field for field in expected if field in actual and actual[field] != expected[field]]
    if not fields:
        fields = [field for field in ("content", "reasoning") if _differs_in_space(whole, streamed, field)]
    for field in fields:
        kind, name = _FIELDS[field]
        reason = f"Streamed, the {name} is {_shown(streamed, field)}. In a whole reply it is {_shown(whole, field)}."
        yield streamed.finding(kind, reason, streamed.wrong_field(field), hint=streamed_logprobs.IN_STREAMING)
    if not fields and streamed.call.settings.top_logprobs:
        yield from streamed_logprobs.differences(whole, streamed)


def _shown(turn: Turn, field: str) -> str:
    value = turn.response.observed(field)
    return "missing" if value is None else repr(value)


def _differs_in_space(whole: Turn, streamed: Turn, field: str) -> bool:
    """Parsers differ on the white space around what they take out. None may add any, or touch a plain reply."""
    actual = streamed.response.observed(field)
    if actual == whole.response.observed(field) or field not in _values(whole):
        return False
    is_plain = not whole.call.tools and whole.output.raw_text == whole.choice.content and whole.choice.finish == "stop"
    return is_plain or parsing.has_added_space(actual, whole)
