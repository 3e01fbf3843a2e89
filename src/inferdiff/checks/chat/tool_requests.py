"""A request that is made for the model to call a tool, against the call that the model wrote."""

from __future__ import annotations

import contextlib

from inferdiff.checks.chat import conversations, parsing, stopping, tool_calls
from inferdiff.checks.chat.turn import Turn, asking, send
from inferdiff.checks.judge import Judge
from inferdiff.core.calls import ChatSettings
from inferdiff.core.errors import NotRun
from inferdiff.core.serving import TOP
from inferdiff.inputs import chats


def call_is_parsed(judge: Judge, tool_choice: str) -> None:
    conversations.require_tools(judge)
    settings = ChatSettings(conversations.FOR_A_CALL, TOP, tool_choice=tool_choice)
    reply_has_the_call(send(judge, asking(chats.FOR_A_TOOL, settings, chats.TOOLS)))


def reply_has_the_call(turn: Turn) -> None:
    """If the model wrote no call, there is no verdict."""
    is_compared = tool_calls.are_as_written(turn)
    with contextlib.suppress(NotRun):
        stopping.ends_rightly(turn)  # a wrong finish reason must not pass for a call that was cut off
    if is_compared:
        parsing.text_is_as_generated(turn)
        parsing.fields_are_valid(turn)
        turn.judge.evidence.summary = "The parsed call is the one that the model wrote."
    elif tool_calls.has_a_call(turn):
        raise NotRun("the reply has a call, but does not show the tokens that the model wrote")
    else:
        tool_calls.report_no_call(turn)
