"""Send a request as a user would, and ask what the server made of its prompt."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from inferdiff.core.chat import Ask
from inferdiff.core.documents import parse
from inferdiff.core.errors import Crash, NoOutput, NotRun
from inferdiff.core.responses import ChatResponse, Choice
from inferdiff.engines.server import chat_replies, failures
from inferdiff.engines.server.client import Answer, Client
from inferdiff.engines.server.dialects import dialect_of
from inferdiff.engines.server.dialects.openai import Body, Shown
from inferdiff.engines.server.served import Served, within

PROBE = "probe"
"""In a finding's details: the path and the body of its request, and what a script looks for in the reply."""
FINISH_REASONS = ("stop", "length", "tool_calls")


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
            answer = self.client.ask(path, body, prompt_tokens + ask.new_tokens * ask.more.get("n", 1))
            return Exchange(path, body, self.read(answer, streamed=bool(ask.more.get("stream"))))
        except Crash as crash:
            crash.details[PROBE] = {"path": path, "body": body}
            raise

    def read(self, answer: Answer, *, streamed: bool) -> ChatResponse:
        if not 200 <= answer.status < 300:
            raise self.client.failure(answer.status, answer.words)
        try:
            parts = [parse(line) for line in chat_replies.lines_of(answer.body.decode(errors="replace"))]
            for part in parts:
                if error := part.get("error") or ("message" in part and "code" in part and part):
                    raise self.client.failure_in_a_body(error)
            found = chat_replies.joined(map(self.dialect.in_openai_shape, parts))
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
            raise failures.unreadable() from None
        if not found.choices:
            raise failures.empty("completion")
        for choice in found.choices:
            if choice.finish is None and (most := self.traits.max_repeats):
                tail = [str(each.token).strip() for each in choice.logprobs[-most:]]
                if (len(tail), len(set(tail))) == (most, 1):
                    raise NoOutput(f"{self.served.kind} gives a reply up once it repeats one token {most} times")
            if choice.finish in (None, "abort", "error"):
                raise failures.cut(choice.finish or "it names no reason")
            if choice.finish not in FINISH_REASONS:
                # A gateway may filter a reply, and a server of an unknown kind may have further reasons of its own.
                if choice.finish == "content_filter" or not self.traits.has_known_reply_fields:
                    raise self.client.refusal(f"the server's reply was cut off ({self.client.shown(choice.finish)})")
                choice.finish = self.client.shown(choice.finish)
            _hide_key(self.client, choice)
        if streamed and len(parts) < 2 and "stream" not in answer.headers.get("Content-Type", ""):
            raise NotRun("the server did not stream its reply")
        found.prompt_text = self.client.key.hidden_in(found.prompt_text) if isinstance(found.prompt_text, str) else None
        found.prompt_ids = found.prompt_ids if _are_ids(found.prompt_ids) else None
        return found

    def text_shown(self, shown: Shown | None) -> str | None:
        text = shown and within(self.client.optional(shown.path, shown.body), *shown.keys)
        return self.client.key.hidden_in(text) if isinstance(text, str) else None

    def ids_shown(self, shown: Shown | None) -> list[int] | None:
        ids = shown and within(self.client.optional(shown.path, shown.body), *shown.keys)
        return ids if isinstance(ids, list) and _are_ids(ids) else None

    def send_unread(self, path: str, body: Body, tokens: int) -> None:
        """Send a request whose reply is not judged. Only an error status raises."""
        answer = self.client.ask(path, body, tokens)
        if answer.status >= 400:
            raise self.client.failure(answer.status, answer.words)


def _hide_key(client: Client, choice: Choice) -> None:
    hidden = client.key.hidden_in
    choice.content, choice.reasoning = hidden(choice.content), hidden(choice.reasoning)
    choice.role = choice.role and hidden(str(choice.role))
    for call in choice.tool_calls:
        call.name, call.arguments = hidden(call.name), hidden(call.arguments)
        call.id = call.id and hidden(str(call.id))
        call.type = call.type and hidden(str(call.type))
    for at, step in enumerate(choice.logprobs):
        texts = {token: hidden(text) for token, text in step.texts.items()}
        choice.logprobs[at] = replace(
            step, token=hidden(step.token) if isinstance(step.token, str) else step.token, texts=texts
        )


def _are_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(token) is int and 0 <= token < 1 << 31 for token in value)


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
