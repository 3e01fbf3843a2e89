"""A reply under stop strings, against the server's own reply to the same request without any."""

from __future__ import annotations

import re
from collections.abc import Iterator

from inferdiff.checks.chat.replies import record_reply
from inferdiff.checks.chat.turn import Turn, asking, require_template, send
from inferdiff.checks.judge import Judge
from inferdiff.core.calls import Chat, ChatSettings
from inferdiff.core.errors import Finding, NotRun
from inferdiff.inputs import chats
from inferdiff.models.chat_spec import BROKEN

_NEVER = "\u00a7\u00a7"
"""No reply has this text, so a stop string that ends with it can only begin."""
_NOT_REPEATABLE = "the server's greedy reply is too short, or is not the same twice"


def end_the_reply(judge: Judge, *, streamed: bool) -> Iterator[Finding]:
    """The stop strings come from the server's own reply without any."""
    require_template(judge)
    for question, stop_lists_for in (
        (chats.OPEN_QUESTIONS[0], _stops_within_the_reply),
        (chats.FOR_A_SHORT_REPLY, _stops_that_begin_at_its_end),
    ):
        call = asking(question, ChatSettings(24))
        free = _without_stop_strings(judge, call)
        for stops in stop_lists_for(free):
            yield from _findings(send(judge, call.changed(stop=stops, stream=streamed)), free)
    if not judge.evidence.compared:
        raise NotRun(_NOT_REPEATABLE)


def end_this_reply(turn: Turn) -> Iterator[Finding]:
    """For one request that has stop strings."""
    yield from _findings(turn, _without_stop_strings(turn.judge, turn.call))
    if not turn.judge.evidence.compared:
        raise NotRun(_NOT_REPEATABLE)


def _without_stop_strings(judge: Judge, call: Chat) -> Turn:
    """It is sent twice, so that it finds the cache as the requests with stop strings do."""
    free = call.changed(stop=(), stream=False)
    send(judge, free)
    return send(judge, free)


def _field_and_text(free: Turn) -> tuple[str, str]:
    """The field in which the reply starts, and its text there."""
    field = "reasoning" if free.choice.reasoning else "content"
    return field, free.response.observed(field).rstrip(BROKEN)


def _stops_within_the_reply(free: Turn) -> Iterator[list[str]]:
    _, text = _field_and_text(free)
    text = text.partition(BROKEN)[0]
    across_words = re.findall(r"\S\S \S\S?", text[4:-4])
    if len(across_words) < 2:
        return
    yield [across_words[len(across_words) // 2]]
    if of_several_bytes := re.search(r"[^\x00-\x7f]", text[1:]):
        yield [of_several_bytes[0]]
    yield [across_words[0] + _NEVER, across_words[-1], across_words[-2]]  # one only begins, and two are out of order


def _stops_that_begin_at_its_end(free: Turn) -> Iterator[list[str]]:
    """Only for a reply that ends by itself: one that max_tokens cuts off may lose what was held back."""
    if free.choice.finish == "stop":
        _, text = _field_and_text(free)
        yield [text[-1:] + _NEVER]


def _findings(turn: Turn, free: Turn) -> Iterator[Finding]:
    stops = list(turn.call.settings.stop)
    field, text = _field_and_text(free)
    cut = min((text.index(stop) for stop in stops if stop in text), default=None)
    expected = text[:cut].strip()
    actual = turn.response.observed(field).rstrip(BROKEN).strip()
    if not (actual.startswith(expected) or expected.startswith(actual)):
        return  # a tie has led to another reply
    record_reply(turn.judge.evidence, "the reply ends where its stop strings say")
    expected_finish = free.choice.finish if cut is None else "stop"
    if actual != expected:
        reason = f"Under the stop strings {stops}, the {field} is {actual!r}. It should be {expected!r}."
        finding = turn.finding("stop", reason, turn.wrong_field(field))
        finding.tags.add("stop-string-shown" if len(actual) > len(expected) else "text-lost")
        yield finding
    elif turn.choice.finish != expected_finish:
        reason = (
            f"Under the stop strings {stops}, the finish reason is {turn.choice.finish!r}, not {expected_finish!r}."
        )
        yield turn.finding("stop", reason, turn.probe("finish", right=[expected_finish]))
