"""One request to a server with its reply, and the findings about it."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any, cast

from inferdiff.checks.chat.output import Output
from inferdiff.checks.chat.served_prompt import ServedPrompt, expected_prompt
from inferdiff.checks.judge import Judge
from inferdiff.core.calls import Chat, ChatSettings
from inferdiff.core.errors import Finding, NotApplicable, NotRun, Refused
from inferdiff.core.probe import PROBE, Probe
from inferdiff.core.prompt import ChatPrompt, Message, Tools
from inferdiff.core.recorder import Origin
from inferdiff.core.serving import Exchange, Server
from inferdiff.models.chat_spec import BROKEN, ChatSpec

_STAGES = {
    "template": "the chat template",
    "prompt-ids": "tokenizing the prompt",
    "prompt": "the chat template or the tokenizer",
    "logprobs": "reporting log-probabilities",
    "sampler": "the sampler",
    "stop": "stopping",
    "usage": "counting tokens",
    "reply-text": "turning tokens into text",
    "parsed-reply": "parsing the reply",
    "truncation": "fitting the prompt into the context",
}
"""The kinds of finding, each with the stage that it names."""
_PATHS_THAT_SCRIPTS_READ = ("/v1/", "/apply-template", "/tokenize")


def recorded_server(judge: Judge) -> Server:
    """The server behind the run's recorder. It loads no reference, since most stages of a chat need none."""
    return cast(Server, judge.subject.recorder)


def chat_spec(judge: Judge) -> ChatSpec | None:
    """What the model's own files say about a conversation, if they are at hand."""
    spec: ChatSpec | None = recorded_server(judge).chat_spec()
    return spec


def require_template(judge: Judge) -> None:
    spec = chat_spec(judge)
    if spec and not spec.has_template:
        raise NotApplicable("the model has no chat template")


def asking(question: Message, settings: ChatSettings, tools: Tools | None = None) -> Chat:
    """The request for a conversation of one message."""
    return Chat(ChatPrompt([question], tools), settings)


def send(judge: Judge, call: Chat, *, may_overflow: bool = False) -> Turn:
    """Send a request. Raises ``NotRun`` if its prompt does not fit the server's context, unless it ``may_overflow``."""
    server = recorded_server(judge)
    _, prompt_size = expected_prompt(chat_spec(judge), call.prompt)
    context = server.info.stated_context
    if context is not None and prompt_size is not None:
        # A server that runs out of context may drop tokens, which would look like a fault of its scores.
        if prompt_size < context:
            call = call.changed(max_tokens=min(call.settings.max_tokens, context - prompt_size))
        elif not may_overflow:
            raise NotRun(f"the prompt does not fit into the server's context of {context:,} tokens")
    try:
        return Turn(judge, call, server.chat(call.prompt, call.settings))
    except Refused:
        # llama-server takes no logprobs in a stream with tools, and Ollama from 0.30 on asks it for a stream.
        if not (call.settings.top_logprobs and (call.tools or call.settings.stream)):
            raise
    call = call.changed(top_logprobs=0)
    return Turn(judge, call, server.chat(call.prompt, call.settings))


class Turn:
    """A ``Chat`` and one choice of its response, with all that is known of its prompt and its generated tokens."""

    def __init__(self, judge: Judge, call: Chat, exchange: Exchange, choice_index: int = 0) -> None:
        self.judge = judge
        self.call = call
        self.exchange = exchange
        self.response = exchange.response
        self.choice = exchange.response.choices[choice_index]
        self.server = recorded_server(judge)
        self.traits = self.server.info.traits
        self.spec = chat_spec(judge)
        self.prompt = ServedPrompt(self.server, self.spec, call, self.response)
        self.output = Output(self.response, self.choice, self.spec, self.server.info)

    def all_choices(self) -> list[Turn]:
        """This turn once for each choice of its response. They share what the server has shown of the prompt."""
        turns = [Turn(self.judge, self.call, self.exchange, index) for index in range(len(self.response.choices))]
        for turn in turns:
            turn.prompt = self.prompt
        return turns

    @property
    def conversation(self) -> ChatPrompt:
        """The prompt of a request to the chat endpoint."""
        assert isinstance(self.call.prompt, ChatPrompt)
        return self.call.prompt

    @property
    def has_a_reference(self) -> bool:
        return not self.judge.subject.candidate.lacks_reference

    @property
    def origin(self) -> Origin | None:
        return self.judge.subject.recorder.origin_of(self.exchange)

    def token_text(self, token: int) -> str:
        """A token as a sentence names it."""
        with contextlib.suppress(LookupError):
            if self.spec:
                text = self.spec.decode([token])
                if BROKEN not in text:
                    return f"{text!r} (id {token})"
        return f"id {token}"

    def probe(self, field: str, *, same_tokens: bool = False, **expectation: Any) -> Probe:
        """This request as a probe of one field. ``expectation`` is ``right``, ``wrong``, ``least`` or ``starts``.

        With ``same_tokens``, the probe holds only while the model generates the tokens of this reply.
        """
        given = {"names": self.response.observed("names")} if same_tokens and self.choice.logprobs else None
        return Probe(self.exchange.path, self.exchange.body, field, given=given, **expectation)

    def wrong_field(self, field: str, *, same_tokens: bool = False) -> Probe:
        """A probe whose fault shows for as long as the field has the value that it has in this reply."""
        return self.probe(field, same_tokens=same_tokens, wrong=self.response.observed(field))

    def finding(self, stage: str, reason: str, probe: Probe | None = None, *, hint: str | None = None) -> Finding:
        """A finding in one stage of this request. With a ``probe``, it gets a script that needs no inferdiff."""
        finding = Finding(stage, f"The request goes wrong in {_STAGES[stage]}. {self.server.hide_key(reason)}")
        finding.hint = hint
        finding.diagnosis["stage"] = stage
        finding.details["prompt"] = _clipped(self.prompt.text or "")
        finding.details["output"] = self.output.parsed_text
        finding.details["caveat"] = ""  # no floor decides a stage
        return self.with_origin(finding, probe)

    def with_origin(self, finding: Finding, probe: Probe | None = None) -> Finding:
        """The finding, with this request noted as the one that shows it."""
        if finding.origin is None and self.origin:
            finding.origin = replace(self.origin, measure=finding.measure)
        if probe and probe.path.startswith(_PATHS_THAT_SCRIPTS_READ):
            finding.details[PROBE] = probe.to_json()
        return finding


def _clipped(text: str) -> str:
    return text if len(text) <= 2000 else f"{text[:1000]}\u2026{text[-1000:]}"
