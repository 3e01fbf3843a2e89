"""What one ``Chat`` promises, whichever check made it. A stored one is replayed and shrunk by this promise."""

from __future__ import annotations

from collections.abc import Iterator

from inferdiff.checks.chat import greedy, json_mode, stages, stop_strings, stopping, streams, tool_requests
from inferdiff.checks.chat.replies import require_all_choices
from inferdiff.checks.chat.turn import Turn
from inferdiff.checks.judge import Judge
from inferdiff.checks.promises import promise_of
from inferdiff.core.calls import Chat
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding
from inferdiff.core.serving import Exchange


@promise_of(Chat)
def _reply_is_as_the_request_says(judge: Judge, call: Chat, exchange: Exchange) -> None:
    """Raises the first finding that the user has not accepted, or else the first of all."""
    accepted = []
    for finding in _findings(Turn(judge, call, exchange)):
        if not judge.evidence.accepts(finding):
            raise finding
        accepted.append(finding)
    if accepted:
        raise accepted[0]


def _findings(turn: Turn) -> Iterator[Finding]:
    """A request's settings say which assertion applies. Without any of note, it goes through all stages."""
    settings = turn.call.settings
    if stopping.forces_a_token(settings):
        yield from stopping.stops_at_the_forced_token(turn)
    elif settings.choices > 1 or settings.sampling != {"temperature": 0}:
        # One reply is too few to tell a sampler.
        turn.judge.evidence.record(Aspect.REPLIES, Against.REQUEST)
        require_all_choices(turn)
    elif not turn.call.is_conversation:
        greedy.is_greedy(turn)
    elif settings.stop:
        yield from stop_strings.end_this_reply(turn)
    elif settings.stream:
        yield from streams.equals_the_whole_reply(turn)
    elif settings.response_format:
        json_mode.replies_are_json([turn])
    elif settings.tool_choice:
        tool_requests.reply_has_the_call(turn)
    else:
        yield from stages.findings(turn)
