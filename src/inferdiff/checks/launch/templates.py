"""The prompts that a server makes of conversations, to compare two commands' chat templates."""

from __future__ import annotations

import contextlib

import msgspec

from inferdiff.checks.evidence import Evidence
from inferdiff.checks.launch.readings import Readable
from inferdiff.core import tags
from inferdiff.core.calls import ChatSettings
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Crash, Finding, NoOutput, NotRun, Refused
from inferdiff.core.probe import Probe
from inferdiff.core.prompt import ChatPrompt
from inferdiff.core.serving import Server
from inferdiff.inputs import chats
from inferdiff.judge.exact import first_difference

Rendered = list[str | int | None]
"""For each conversation: the prompt's text, or else its length in tokens, or ``None`` if the server shows neither."""

_CONVERSATIONS = (
    *(ChatPrompt(messages) for messages in chats.CONVERSATIONS),
    *(ChatPrompt(messages, chats.TOOLS) for messages in chats.WITH_TOOLS),
)
_ONE_TOKEN = ChatSettings(1)
_EXCERPT = 60


class Templates(Readable[Rendered]):
    def read(self, server: Server) -> Rendered:
        return [_rendered(server, conversation) for conversation in _CONVERSATIONS]


def _rendered(server: Server, conversation: ChatPrompt) -> str | int | None:
    if shown := server.render_prompt(conversation, _ONE_TOKEN):
        return shown.value
    with contextlib.suppress(Refused, NoOutput, Crash):  # the chat suite reports those
        response = server.chat(conversation, _ONE_TOKEN).response
        return response.prompt_text or response.prompt_tokens
    return None


def are_the_same(expected: Rendered, actual: Rendered, evidence: Evidence) -> None:
    """Each conversation that both servers take becomes the same prompt."""
    pairs = [pair for pair in zip(expected, actual, strict=True) if pair[0] and type(pair[0]) is type(pair[1])]
    if not pairs:
        raise NotRun("the server does not show what it makes of a conversation")
    for of_the_plain_run, of_the_command in pairs:
        evidence.record(Aspect.TEMPLATE, Against.PLAIN_RUN)
        if isinstance(of_the_plain_run, str) and isinstance(of_the_command, str):
            _require_the_same_text(of_the_plain_run, of_the_command)
        elif of_the_plain_run != of_the_command:
            reason = f"A conversation has {of_the_command} tokens, and in the plain run {of_the_plain_run}."
            finding = Finding("template", reason)
            finding.tags.add(tags.PLAIN_RUN)
            raise finding


def probe(server: Server, expected: Rendered) -> Probe | None:
    """A request that shows the server's prompt to differ from the plain run's. A prompt with a date shows nothing."""
    for conversation, right in zip(_CONVERSATIONS, expected, strict=True):
        if not isinstance(right, str) or chats.without_dates(right) != right:
            continue
        with contextlib.suppress(NotRun):
            shown = server.render_prompt(conversation, _ONE_TOKEN)
            if shown and shown.value != right:
                return msgspec.structs.replace(shown.probe, right=[right])
    return None


def _require_the_same_text(expected: str, actual: str) -> None:
    if chats.without_dates(expected) == chats.without_dates(actual):  # midnight may pass between two starts
        return
    at = first_difference(actual, expected) or 0
    finding = Finding(
        "template",
        f"From character {at + 1} on, the server's prompt reads {actual[at : at + _EXCERPT]!r}. "
        f"The plain run, with the model's own template, gives {expected[at : at + _EXCERPT]!r}.",
    )
    finding.tags.add(tags.PLAIN_RUN)
    finding.details |= {"output": actual, "expected": expected}
    raise finding
