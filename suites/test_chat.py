"""A request to a server's chat endpoint is right from its template to its parsed reply."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

from inferdiff.checks.chat import (
    conversations,
    endpoints,
    json_mode,
    stop_strings,
    stopping,
    streams,
    tool_requests,
    truncation,
)
from inferdiff.checks.judge import Judge
from inferdiff.checks.traffic import Sizes, at_most
from inferdiff.core.errors import Finding
from inferdiff.inputs import chats
from inferdiff.plugin.declarations import also_reads, compares_output, costs, needs, sends
from inferdiff.runner.cases import cases, run_cases

pytestmark = needs("chat")


def past_half_the_context(size: Sizes) -> int:
    """The mean length of a prompt that overflows the context and of a short one beside it."""
    context = size.within_context(truncation.longest_context(size.profile))
    return context * 11 // 20 + 2 * size.chat + 100


@compares_output()
@costs(5, rank=40)
@sends(lambda size: at_most(len(chats.CONVERSATIONS), tokens=size.chat + conversations.NEW_TOKENS))
@sends(lambda size: size.each_own_prompt(2, size.chat + conversations.FOR_A_CALL))
@also_reads("prompts")
def test_reply_is_right_at_each_stage(judge: Judge) -> None:
    """Exact, but for the scores: a conversation's template, token ids, scores, greedy choices, stop, usage, reply."""
    run_cases(judge, conversations.plain_and_own(judge))


@sends(lambda size: at_most(2 * len(chats.WITH_TOOLS), tokens=size.chat_with_tools + 8))
def test_tools_and_results_reach_the_model(judge: Judge) -> None:
    """Exact, but for the scores: the same stages for a conversation with a tool, its call and its result."""
    run_cases(judge, conversations.with_tools(judge))


@pytest.mark.parametrize("choice", ["auto", "required"])
@sends(lambda size: at_most(2, tokens=size.chat_with_tools + conversations.FOR_A_CALL))
@cases()
def test_tool_call_is_parsed(judge: Judge, choice: str) -> None:
    """Exact: a call that the model wrote comes back with the name and the arguments that it wrote."""
    tool_requests.call_is_parsed(judge, choice)


@pytest.mark.parametrize("kind", ["json_object", "json_schema"])
@sends(lambda size: at_most(2, tokens=size.chat + 40))
@cases()
def test_json_mode_gives_json(judge: Judge, kind: str) -> None:
    """Exact: under a response format, the content is JSON of that format, whatever the model would rather say."""
    json_mode.gives_json(judge, kind)


@pytest.mark.parametrize("reply", ["whole", "streamed"])
@sends(lambda size: at_most(8, tokens=size.chat + 24))
@cases()
def test_stop_strings_end_the_reply(judge: Judge, reply: str) -> Iterator[Finding]:
    """Exact: a reply ends before its first stop string, also within a token, and loses nothing to one that fails."""
    return stop_strings.end_the_reply(judge, streamed=reply == "streamed")


@sends(lambda size: at_most(8, tokens=size.chat + 3))
@cases()
def test_end_tokens_end_the_reply(judge: Judge) -> Iterator[Finding]:
    """Exact: a reply ends at each of the end tokens that the model's files name."""
    return stopping.stops_at_each_end_token(judge)


@pytest.mark.parametrize("about", ["text", "reasoning", "tools"])
@sends(lambda size: at_most(7, tokens=size.chat_with_tools + conversations.FOR_A_CALL))
@sends(lambda size: size.each_own_prompt(7, size.chat + conversations.FOR_A_CALL))
def test_streamed_reply_equals_whole(judge: Judge, about: str) -> None:
    """Exact, but for the scores: a stream has the content, reasoning, calls, finish and usage of the whole reply."""
    run_cases(judge, streams.streams_about(judge, about))


@pytest.mark.parametrize("shape", ["message", "conversation"])
@sends(lambda size: at_most(2, tokens=past_half_the_context(size)))
def test_prompt_is_never_truncated(judge: Judge, shape: str) -> None:
    """Exact: a prompt past the context gets an error, and never an answer to a part of it."""
    run_cases(judge, truncation.PastTheContext(judge, messages=1 if shape == "message" else 5))


@needs("requests")
@sends(lambda size: at_most(2, tokens=size.chat + 16))
@cases()
def test_logprobs_equal_the_completions(judge: Judge) -> None:
    """Up to rounding: the chat endpoint reports the log-probabilities that its prompt gets as a completion."""
    endpoints.report_the_same_logprobs(judge)
