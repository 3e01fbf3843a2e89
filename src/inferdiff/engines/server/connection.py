"""Send a request as a user would, and ask what the server made of its prompt."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

from inferdiff.core.calls import Chat
from inferdiff.core.errors import Crash
from inferdiff.core.probe import PROBE, Probe
from inferdiff.core.prompt import ChatPrompt
from inferdiff.core.serving import Exchange
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.dialects import dialect_of
from inferdiff.engines.server.dialects.openai import Body, Shown
from inferdiff.engines.server.replies import read_response
from inferdiff.engines.server.served import Served, as_token_ids, within


class Connection:
    """One server, spoken to in its dialect."""

    def __init__(self, served: Served, timeout: float, client: Client | None = None) -> None:
        self.served = served
        self.dialect = dialect_of(served)
        self.traits = self.dialect.traits
        self.client = client or Client(served.root, timeout, self.dialect.workarounds)

    def request(self, call: Chat) -> tuple[str, Body]:
        """The path and the body of a request, as this kind of server spells it."""
        return self.dialect.request(self.served, _on_the_wire(call))

    def adapter_fields(self, name: str) -> Body:
        """The fields with which a request uses the LoRA adapter of this name."""
        return self.dialect.with_lora(self.served, name)

    def why_seeds_are_ignored(self) -> str | None:
        """Why the server, as it is set up, ignores a request's seed by design. ``None`` if it does not."""
        return self.dialect.ignores_seeds(self.client, self.served)

    def rendering(self, body: Body) -> Shown | None:
        """The request that shows the text which this chat request becomes, if the server has one."""
        return self.dialect.rendering(self.served, body)

    def tokenizing(self, text: str) -> Shown | None:
        """The request that shows the token ids of a rendered prompt, if the server has one."""
        return self.dialect.tokenizing(self.served, text)

    def exchange(self, call: Chat, prompt_tokens: int = 0) -> Exchange:
        """``prompt_tokens`` is about how long the prompt is, for the run's count of what it sends."""
        path, body = self.request(call)
        try:
            reply = self.client.ask(path, body, prompt_tokens + call.settings.max_tokens * call.settings.choices)
            completion = read_response(self.client, self.dialect, reply, streamed=call.settings.stream)
            return Exchange(path, body, completion.response)
        except Crash as crash:
            crash.details[PROBE] = Probe(path, body).to_json()
            raise

    def text_shown(self, shown: Shown | None) -> str | None:
        text = shown and within(self.client.optional(shown.path, shown.body), *shown.keys)
        return self.client.key.hidden_in(text) if isinstance(text, str) else None

    def ids_shown(self, shown: Shown | None) -> list[int] | None:
        ids = shown and within(self.client.optional(shown.path, shown.body), *shown.keys)
        return as_token_ids(ids)

    def send_unread(self, path: str, body: Body, tokens: int) -> None:
        """Send a request whose reply is not judged. Only an error status raises."""
        reply = self.client.ask(path, body, tokens)
        if reply.status >= 400:
            raise self.client.failure(reply.status, reply.error_message)


def _on_the_wire(call: Chat) -> Chat:
    """A template takes the arguments of a tool call as an object, and the API as a string of JSON."""
    if not isinstance(call.prompt, ChatPrompt):
        return call
    messages = []
    for message in call.prompt.messages:
        tool_calls = message.get("tool_calls")
        if isinstance(tool_calls, list):
            messages.append(message | {"tool_calls": [_with_json_arguments(tool_call) for tool_call in tool_calls]})
        else:
            messages.append(message)
    return replace(call, prompt=replace(call.prompt, messages=messages))


def _with_json_arguments(tool_call: Any) -> Any:
    arguments = within(tool_call, "function", "arguments")
    if not isinstance(arguments, dict):
        return tool_call
    function = tool_call["function"] | {"arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"type": "function"} | tool_call | {"function": function}
