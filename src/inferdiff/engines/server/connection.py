"""Send a request as a user would, and ask what the server made of its prompt."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from inferdiff.core.chat import Ask
from inferdiff.core.errors import Crash
from inferdiff.core.responses import ChatResponse
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.dialects import dialect_of
from inferdiff.engines.server.dialects.openai import Body, Shown
from inferdiff.engines.server.replies import read_response
from inferdiff.engines.server.served import Served, as_token_ids, within

PROBE = "probe"
"""In a finding's details: the path and the body of its request, and what a script looks for in the reply."""


@dataclass(frozen=True)
class Exchange:
    path: str
    body: Body
    response: ChatResponse


class Connection:
    """One server, spoken to in its dialect."""

    def __init__(self, served: Served, timeout: float, client: Client | None = None) -> None:
        self.served = served
        self.dialect = dialect_of(served)
        self.traits = self.dialect.traits
        self.client = client or Client(served.root, timeout, self.dialect.workarounds)

    def request(self, ask: Ask) -> tuple[str, Body]:
        """The path and the body of a request, as this kind of server spells it."""
        return self.dialect.request(self.served, _on_the_wire(ask))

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

    def exchange(self, ask: Ask, prompt_tokens: int = 0) -> Exchange:
        """``prompt_tokens`` is about how long the prompt is, for the run's count of what it sends."""
        path, body = self.request(ask)
        try:
            reply = self.client.ask(path, body, prompt_tokens + ask.new_tokens * ask.more.get("n", 1))
            completion = read_response(self.client, self.dialect, reply, streamed=bool(ask.more.get("stream")))
            return Exchange(path, body, completion.response)
        except Crash as crash:
            crash.details[PROBE] = {"path": path, "body": body}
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


def _on_the_wire(ask: Ask) -> Ask:
    """A template takes the arguments of a call as an object, and the API as a string of JSON."""

    def message(given: Mapping[str, Any]) -> Mapping[str, Any]:
        calls = given.get("tool_calls")
        return {**given, "tool_calls": [*map(call, calls)]} if isinstance(calls, list) else given

    def call(given: Any) -> Any:
        if not isinstance(arguments := within(given, "function", "arguments"), dict):
            return given
        function = given["function"] | {"arguments": json.dumps(arguments, ensure_ascii=False)}
        return {"type": "function"} | given | {"function": function}

    messages: Any = ask.prompt
    return replace(ask, prompt=[*map(message, messages)]) if ask.is_chat else ask
