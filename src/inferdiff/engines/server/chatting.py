"""A server's part of a chat check: the request, what the server shows of its prompt, and advice on a finding."""

from __future__ import annotations

from inferdiff.core.calls import Chat
from inferdiff.core.errors import Finding
from inferdiff.core.prompt import ChatPrompt, Prompt, TextPrompt
from inferdiff.core.sampler import Sampler
from inferdiff.core.serving import Exchange, FittingPenalties
from inferdiff.engines.server.advice import GivesAdvice
from inferdiff.engines.server.connection import Connection
from inferdiff.engines.server.key import Key
from inferdiff.models.chat_spec import ChatSpec

_CHARACTERS_A_TOKEN = 3


def chat(connection: Connection, spec: ChatSpec | None, call: Chat) -> Exchange:
    """Send a call. A conversation that the model's own template refuses is not sent: an error would be no fault."""
    exchange = connection.exchange(call, _size_of(call.prompt, spec))
    response = exchange.response
    if spec and response.prompt_ids and _adds_the_key(spec.decode(response.prompt_ids), call, connection.client.key):
        response.prompt_ids = None  # checks decode these ids, and send them again in calls that a result stores
    return exchange


def _adds_the_key(served_prompt: str, call: Chat, key: Key) -> bool:
    """Whether the server has put the API key into a prompt. A long text may have the words of a made-up key anyway."""
    return key.is_mostly_in(served_prompt) and not key.is_mostly_in(str(call.prompt.plain()))


def _size_of(prompt: Prompt, spec: ChatSpec | None) -> int:
    """About how many tokens a prompt has, for the run's count of what it sends."""
    if isinstance(prompt, ChatPrompt):
        if spec:
            return len(spec.encode(spec.render(prompt.messages, prompt.tools)))
        return len(str(prompt.messages)) // _CHARACTERS_A_TOKEN
    if isinstance(prompt, TextPrompt) and spec:
        return len(spec.encode(prompt.plain()))
    return len(prompt.plain())


class ServerAdviser:
    """The ``Adviser`` that checks get: the advice of this kind of server, on this running one."""

    def __init__(self, connection: Connection, spec: ChatSpec | None) -> None:
        self._connection = connection
        self._spec = spec
        self._advice = connection.dialect if isinstance(connection.dialect, GivesAdvice) else GivesAdvice()

    def on_template(self, finding: Finding, prompt: ChatPrompt) -> None:
        if self._spec:
            self._advice.on_template(finding, self._connection.client, self._connection.served, self._spec, prompt)

    def on_penalty(self, finding: Finding, own: Sampler, fitting: FittingPenalties | None) -> None:
        self._advice.on_penalty(finding, self._connection.client, self._connection.served, own, fitting)

    def on_truncation(self, finding: Finding) -> None:
        self._advice.on_truncation(finding, self._connection.client, self._connection.served)

    def why_seeds_are_ignored(self) -> str | None:
        return self._connection.why_seeds_are_ignored()
