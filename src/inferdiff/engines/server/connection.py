"""Send a request as a user would, and ask what the server made of its prompt."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

from inferdiff.core.calls import Chat
from inferdiff.core.errors import Crash, NotRun
from inferdiff.core.probe import PROBE, Probe
from inferdiff.core.prompt import ChatPrompt
from inferdiff.core.serving import Exchange, Shown
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.dialects import dialect_of
from inferdiff.engines.server.dialects.base import Body
from inferdiff.engines.server.dialects.mixins import MayIgnoreSeeds, ShowsPromptIds, ShowsRenderedPrompt, TakesAdapters
from inferdiff.engines.server.replies import read_response
from inferdiff.engines.server.served import Served, as_token_ids, within


class Connection:
    """One server, spoken to in its dialect."""

    def __init__(self, served: Served, client: Client) -> None:
        self.served = served
        self.client = client
        self.dialect = dialect_of(served)
        self.traits = self.dialect.traits

    @classmethod
    def open(cls, served: Served, timeout: float) -> Connection:
        """A connection with a client of its own, which knows the workarounds for this kind of server."""
        return cls(served, Client(served.root, timeout, dialect_of(served).workarounds))

    def request(self, call: Chat) -> tuple[str, Body]:
        """The path and the body of a request, as this kind of server spells it."""
        return self.dialect.request(self.served, _with_api_tool_calls(call))

    def adapter_fields(self, name: str) -> Body:
        """The fields with which a request uses the LoRA adapter of this name, which is one of ``served.loras``."""
        if not isinstance(self.dialect, TakesAdapters):
            raise NotRun(f"{self.dialect.kind} is not known to take LoRA adapters")
        return self.dialect.adapter_fields(self.served, name)

    def why_seeds_are_ignored(self) -> str | None:
        """Why the server, as it is set up, ignores a request's seed by design. ``None`` if it does not."""
        if isinstance(self.dialect, MayIgnoreSeeds):
            return self.dialect.why_seeds_are_ignored(self.client, self.served)
        return None

    def rendered(self, call: Chat) -> Shown[str] | None:
        """The text that the server makes of a conversation, if it has a request that shows it."""
        _, body = self.request(call)
        if not isinstance(self.dialect, ShowsRenderedPrompt):
            return None
        probe = self.dialect.rendering(self.served, body)
        text = self._look_up(probe)
        return Shown(self.client.key.redact(text), probe) if isinstance(text, str) else None

    def tokenized(self, text: str) -> Shown[list[int]] | None:
        """The ids that the server makes of a rendered prompt, if it has a request that shows them."""
        if not isinstance(self.dialect, ShowsPromptIds):
            return None
        probe = self.dialect.tokenizing(self.served, text)
        ids = as_token_ids(self._look_up(probe))
        return None if ids is None else Shown(ids, probe)

    def _look_up(self, probe: Probe) -> Any:
        return within(self.client.optional_object(probe.path, probe.body), *probe.keys)

    def exchange(self, call: Chat, prompt_tokens: int = 0) -> Exchange:
        """Send a call and read its response. ``prompt_tokens`` is about how long the prompt is, to count traffic."""
        path, body = self.request(call)
        try:
            reply = self.client.send(path, body, prompt_tokens + call.settings.max_tokens * call.settings.choices)
            completion = read_response(self.client, self.dialect, reply, streamed=call.settings.stream)
            return Exchange(path, body, completion.response)
        except Crash as crash:
            crash.details[PROBE] = Probe(path, body).to_json()
            raise

    def send_unread(self, path: str, body: Body, tokens: int) -> None:
        """Send a request whose reply is not judged. Only an error status raises."""
        reply = self.client.send(path, body, tokens)
        if reply.status >= 400:
            raise self.client.failure(reply.status, reply.error_message)


def _with_api_tool_calls(call: Chat) -> Chat:
    """The call with the arguments of its tool calls as strings of JSON. A template takes objects, the API strings."""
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
