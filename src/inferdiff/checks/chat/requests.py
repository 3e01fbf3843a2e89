"""The chat suite's assertions on requests that are made for one purpose: a call, a stop or a long prompt."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace

from inferdiff.checks.chat import calls, conversations, parsing, stages
from inferdiff.checks.chat.turn import Turn, require_template, server_of
from inferdiff.checks.subject import Judge
from inferdiff.core.chat import Ask
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import FATAL, Crash, Finding, NotRun, Refused
from inferdiff.core.tags import DEVICE_FAILED
from inferdiff.core.words import plural
from inferdiff.inputs import chats
from inferdiff.models.chat_spec import BROKEN

_FILLER = "The ferry leaves at seven and calls at every island. "
_NEVER = "\u00a7\u00a7"


def _record_reply(judge: Judge, promise: str, against: Against = Against.REQUEST) -> None:
    """Count one reply that has been held against a promise, whether it kept it or not."""
    judge.evidence.cases += 1
    judge.evidence.record(Aspect.REPLIES, against)
    judge.evidence.summary = f"In {plural(judge.evidence.cases, 'case')}, {promise}."


def call_is_parsed(judge: Judge, tool_choice: str) -> None:
    conversations.require_tools(judge)
    tools = {"tools": chats.TOOLS, "tool_choice": tool_choice}
    turn = Turn(judge, Ask([chats.FOR_A_TOOL], conversations.FOR_A_CALL, more=tools))
    is_compared = calls.are_as_written(turn)
    with contextlib.suppress(NotRun):
        stages.stop(turn)  # a wrong finish reason must not pass for a call that was cut off
    if is_compared:
        parsing.text(turn)
        parsing.fields(turn)
        judge.evidence.summary = "The parsed call is the one that the model wrote."
    elif calls.has_a_call(turn):
        raise NotRun("the reply has a call, but does not show the tokens that the model wrote")
    else:
        calls.report_no_call(turn)


def stops_at_strings(judge: Judge, *, streamed: bool) -> Iterator[Finding]:
    """The strings come from the server's own reply without any."""
    require_template(judge)
    for question in (chats.OPEN_QUESTIONS[0], chats.FOR_A_SHORT_REPLY):
        ask = Ask([question], 24, top=0)
        free = [Turn(judge, ask) for _ in range(2)][-1]  # the second finds the cache as the later ones do
        field = "reasoning" if free.choice.reasoning else "content"
        text, has_ended = getattr(free.choice, field).rstrip(BROKEN), free.choice.finish == "stop"
        # A reply that max_tokens cuts off may lose what was held back, as it may lose half a character.
        for stops in (
            _stops_in(text.partition(BROKEN)[0])
            if question is not chats.FOR_A_SHORT_REPLY
            else [[text[-1:] + _NEVER]] * has_ended
        ):
            turn = Turn(judge, replace(ask, more={"stop": stops} | ({"stream": True} if streamed else {})))
            cut = min((text.index(each) for each in stops if each in text), default=None)
            said, right = getattr(turn.choice, field).rstrip(BROKEN).strip(), text[:cut].strip()
            finish, under = free.choice.finish if cut is None else "stop", f"Under the stop strings {stops}"
            if not (said.startswith(right) or right.startswith(said)):
                continue  # a tie has led to another reply
            _record_reply(judge, "the reply ends where its stop strings say")
            if said != right:
                reason = f"{under}, the {field} is {said!r}. It should be {right!r}."
                finding = turn.finding("stop", reason, field=field, wrong=getattr(turn.choice, field))
                finding.tags.add("stop-string-shown" if len(said) > len(right) else "text-lost")
                yield finding
            elif turn.choice.finish != finish:
                reason = f"{under}, the finish reason is {turn.choice.finish!r}, not {finish!r}."
                yield turn.finding("stop", reason, field="finish", right=[finish])
    if not judge.evidence.compared:
        raise NotRun("the server's greedy reply is too short, or is not the same twice")


def _stops_in(text: str) -> Iterator[list[str]]:
    """Across two words from within one; a character of several bytes; one that only begins, and two out of order."""
    if len(across := re.findall(r"\S\S \S\S?", text[4:-4])) >= 2:
        yield [across[len(across) // 2]]
        yield from ([char] for char in re.findall(r"[^\x00-\x7f]", text[1:])[:1])
        yield [across[0] + _NEVER, across[-1], across[-2]]


def stops_at_each_end_token(judge: Judge) -> Iterator[Finding]:
    require_template(judge)
    if not (spec := server_of(judge).completions.read_spec()) or not spec.end_tokens:
        raise NotRun("only the model's own files tell its end tokens")
    for token in spec.end_tokens[:8]:
        turn = Turn(judge, Ask([chats.OPEN_QUESTIONS[0]], 3, {"temperature": 0, "logit_bias": ((token, 100.0),)}))
        said = turn.said.replace(spec.decode([token]), "").strip()
        if turn.tokens[:1] != (token,) if turn.tokens else said:
            raise NotRun("the server ignores logit_bias, by which this check has it generate an end token")
        _record_reply(judge, "the reply ends at an end token of the model", Against.ORIGINAL)
        if turn.choice.finish == "length":
            yield stages.went_on(turn, token)


def longest_context(profile: str) -> int:
    return 1 << 20 if profile == "nightly" else 16_400


def is_whole_or_refused(judge: Judge, *, turns: int) -> None:
    require_template(judge)
    server, spec = server_of(judge), server_of(judge).completions.read_spec()
    if not (context := server.served.context or judge.subject.context):
        raise NotRun("neither the server nor a model tells the context")
    if context > longest_context(judge.subject.options.profile):
        raise NotRun(f"a prompt past the context of {context:,} tokens is costly: --profile nightly sends it")
    if Turn(judge, Ask([chats.OPEN_QUESTIONS[0]], 1, top=0)).response.prompt_tokens is None:
        raise NotRun("the server does not count the tokens of a prompt")

    def count(text: str) -> int:
        return len(spec.encode(text)) if spec else len(text.split())

    text = _FILLER * (1 + (context + 64) * 110 // count(_FILLER * 100) // turns)
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at in range(turns)]
    promise = f"a prompt past the context of {context:,} tokens is refused or read whole"
    try:
        turn = Turn(judge, Ask(messages, 1, top=0), may_overflow=True)
    except (Refused, Crash) as error:  # this request is not valid, so any error will do that leaves the server up
        if isinstance(error, Crash) and (error.kind in FATAL or DEVICE_FAILED in error.tags):
            raise
        _record_reply(judge, promise)
        return
    if turn.response.prompt_tokens is None:
        raise NotRun("the server does not count the tokens of this prompt")
    _record_reply(judge, promise)
    least = turns * count(text) * 19 // 20
    if turn.response.prompt_tokens < least:
        raise stages.truncation(turn, f"It has over {least:,} tokens.", least)
