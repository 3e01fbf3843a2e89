"""One request to a server, with all that can be known of the prompt that it became and the tokens that answered it."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from inferdiff.checks.subject import Judge
from inferdiff.core.chat import Ask
from inferdiff.core.errors import Finding, NotApplicable, NotRun, Refused
from inferdiff.core.responses import Choice
from inferdiff.core.sampler import Drawn, Rules
from inferdiff.core.trace import Forced, Tokens, Trace
from inferdiff.engines.server import connection
from inferdiff.engines.server.advice import Adviser
from inferdiff.engines.server.dialects.openai import TOP, Shown
from inferdiff.engines.server.engine import ServerEngine
from inferdiff.models.chat_spec import BROKEN, ChatSpec

UNDERFLOW = -80.0
"""Below this log-probability, a float32 probability loses its digits."""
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


def server_of(judge: Judge) -> ServerEngine:
    return cast(ServerEngine, judge.subject.bare_engine)


def require_template(judge: Judge) -> None:
    if (spec := server_of(judge).completions.read_spec()) and not spec.has_template:
        raise NotApplicable("the model has no chat template")


class Turn:
    """``expected`` is the prompt as the model's own template renders it."""

    def __init__(self, judge: Judge, ask: Ask, *, may_overflow: bool = False) -> None:
        """Raises ``NotRun`` for a prompt that does not fit the server's context, unless it ``may_overflow``."""
        self.judge, self.server = judge, server_of(judge)
        self.spec: ChatSpec | None = self.server.completions.read_spec()
        self.expected = ask.prompt if isinstance(ask.prompt, str) else None
        if self.spec and ask.is_chat:
            self.expected = self.spec.render(ask.prompt, ask.more.get("tools"))
        self.expected_size = len(self.spec.encode(self.expected)) if self.spec and self.expected is not None else None
        self.ask = self._within_context(ask, may_overflow)
        size = self.expected_size or (len(str(ask.prompt)) // 3 if ask.is_chat else len(ask.prompt))
        try:
            self.exchange = self.server.connection.exchange(self.ask, size)
        except Refused:
            # llama-server takes no logprobs in a stream with tools, and Ollama from 0.30 on asks it for a stream.
            if not (ask.top and ask.more.keys() & {"tools", "stream"}):
                raise
            self.ask = replace(self.ask, top=0)
            self.exchange = self.server.connection.exchange(self.ask, size)
        self.response = self.exchange.response
        self.choice: Choice = self.response.choices[0]

    def _within_context(self, ask: Ask, may_overflow: bool) -> Ask:
        """A server that runs out of context may drop tokens, which would look like a fault of its scores."""
        context = self.server.served.context
        if context is None or self.expected_size is None:
            return ask
        room = context - self.expected_size
        if room > 0:
            return replace(ask, new_tokens=min(ask.new_tokens, room))
        if may_overflow:
            return ask
        raise NotRun(f"the prompt does not fit into the server's context of {context:,} tokens")

    @property
    def rules(self) -> tuple[Rules, ...]:
        return self.server.traits.sampler_rules

    @property
    def adviser(self) -> Adviser:
        dialect = self.server.connection.dialect
        return dialect if isinstance(dialect, Adviser) else Adviser()

    def of_choice(self, index: int) -> Turn:
        other = copy.copy(self)
        other.choice = self.response.choices[index]
        return other

    # The prompt

    @cached_property
    def rendering(self) -> Shown | None:
        return self.server.connection.rendering(self.exchange.body) if self.ask.is_chat else None

    @cached_property
    def shown_text(self) -> str | None:
        return self.response.prompt_text or self.server.connection.text_shown(self.rendering)

    @cached_property
    def tokenizing(self) -> Shown | None:
        return self.server.connection.tokenizing(self.shown_text) if self.shown_text else None

    @cached_property
    def shown_ids(self) -> list[int] | None:
        return self.response.prompt_ids or self.server.connection.ids_shown(self.tokenizing)

    @cached_property
    def prompt(self) -> Tokens | None:
        """The ids that the server computed on, as far as it shows them or their count bears them out."""
        if not self.ask.is_chat and not isinstance(self.ask.prompt, str):
            return cast(Tokens, tuple(self.ask.prompt))
        text, counted = self.shown_text or self.expected, self.response.prompt_tokens
        ways = [self.shown_ids] if self.shown_ids else []
        if self.spec and text and not ways:
            ways = [self.spec.encode(text), [*self.spec.opening, *self.spec.encode(text)]]
        return next((tuple(ids) for ids in ways if counted in (None, len(ids))), None)

    # The output

    def id_of(self, name: int | str) -> int | None:
        return name if isinstance(name, int) else self.server.completions.id_of(name)

    @property
    def tokens(self) -> Tokens:
        """Up to the first that the reply leaves out, or names by a text that is no single token's."""
        if self.choice.token_ids:
            return tuple(self.choice.token_ids)
        found = []
        for each in () if self._has_unmarked_gaps else self.choice.logprobs:
            if (token := self.id_of(each.token)) is None or self._follows_a_gap(token, each.raw_bytes):
                break
            found.append(token)
        return tuple(found)

    @property
    def _has_unmarked_gaps(self) -> bool:
        return (
            len(self.response.choices) == 1 and self.response.lists_too_few and not self.server.traits.takes_token_ids
        )

    def _follows_a_gap(self, token: int, data: bytes) -> bool:
        if not self.server.traits.skips_partial_characters or data.isascii():
            return False
        return not self.spec or data.decode(errors="replace") != self.spec.decode([token])

    @property
    def is_whole(self) -> bool:
        """Whether ``tokens`` are all that were generated, but perhaps for an end token."""
        all_listed = 0 < len(self.tokens) == len(self.choice.logprobs) and not self.response.lists_too_few
        return bool(self.choice.token_ids) or all_listed

    @property
    def raw(self) -> str | None:
        """The text of all tokens before any parser, without control tokens."""
        if self.spec and self.is_whole:
            return self.spec.decode(self.tokens, control=False)
        if self.server.traits.skips_partial_characters and self.choice.logprobs:
            return b"".join(each.raw_bytes for each in self.choice.logprobs).decode(errors="replace")
        return None

    @property
    def generated(self) -> str:
        """All that the model wrote before its end token, with control tokens if their ids are known."""
        if self.spec and self.is_whole:
            return self.spec.decode([token for token in self.tokens if token not in self.spec.end_tokens])
        return self.said if self.raw is None else self.raw

    def listed_at(self, at: int) -> dict[int, float]:
        """The top scores at a position and the chosen token's, as far as their ids are known, the best first."""
        if at >= len(self.choice.logprobs):
            return {}
        step = self.choice.logprobs[at]
        return self._by_id([*step.top, (step.token, step.logprob)])

    def _by_id(self, scores: Sequence[tuple[int | str, float]]) -> dict[int, float]:
        named = ((self.id_of(name), score) for name, score in scores)
        return {token: score for token, score in named if token is not None and not score < UNDERFLOW}

    def trace(self, tokens: Tokens | None = None) -> Trace:
        """For the reference to rescore. With other ``tokens`` it has no scores."""
        if self.prompt is None:
            raise NotRun("the server does not show its prompt, and counts other tokens than the model's template gives")
        given = self.tokens if tokens is None else tokens
        if not given:
            raise NotRun("the reply names no token")
        self.server.completions.require_known([*self.prompt, *given])
        trace = Trace(self.prompt, given, Forced(len(given)), self.server.precision, path=self.exchange.path)
        steps = self.choice.logprobs[: len(given)]
        if tokens is not None or len(steps) < len(given):
            return trace
        trace = replace(trace, logprobs=np.array([step.logprob for step in steps]))
        rows = [list(self._by_id(step.top).items())[:TOP] for step in steps]
        if not (count := min(map(len, rows))):
            return trace
        top = np.array([row[:count] for row in rows])
        ids = top[..., 0].astype(np.int64)
        self.server.completions.require_known(ids.ravel().tolist())
        return replace(trace, top=(ids, top[..., 1]))

    def drawn(self) -> Drawn:
        """The server's own scores where it lists them, and the reference's elsewhere."""
        trace, is_raw = self.trace(), self.server.traits.has_raw_logprobs
        rescored, floor = self.judge.rescore(self.judge.comparable(trace))
        logits = rescored.truth.astype(np.float64)
        peaks = logits.max(axis=-1, keepdims=True)
        totals = peaks + np.log(np.exp(logits - peaks).sum(axis=-1, keepdims=True))
        limit, usual = floor.limit("token/worst") * floor.logprob, float(np.median(floor.logprob))
        slack, share = np.repeat(limit[:, None], logits.shape[-1], axis=1), np.ones(len(logits))
        for at in range(len(logits)) if is_raw else ():
            if listed := self.listed_at(at):
                ids, scores = [*listed], np.array([*listed.values()]) + totals[at]
                self.server.completions.require_known(ids)
                if not np.abs(scores - logits[at, ids]).max() <= 2 * limit[at]:
                    raise NotRun("the server's scores differ from the reference's before its sampler gets them")
                logits[at, ids], slack[at, ids] = scores, 0.0
                share[at] = max(0.0, 1 - float(np.exp(scores - totals[at]).sum()))
        hidden = () if self.choice.token_ids or not self.spec else (*self.spec.unnamed, *self.spec.end_tokens)
        hidden = tuple(token for token in hidden if token < logits.shape[-1])
        noise = 2 * usual * float(share.mean())
        tokens = trace.tokens[: len(logits)]
        return Drawn(trace.prompt, tokens, logits, slack, float(limit.max()), noise, hidden, path=trace.path)

    # Findings

    def finding(self, stage: str, reason: str, hint: str | None = None, /, **probe: Any) -> Finding:
        """A script sends the request again. ``probe`` says what it then looks at: see ``script.standalone.shows``."""
        finding = Finding(
            stage, f"The request goes wrong in {_STAGES[stage]}. {self.server.client.key.hidden_in(reason)}"
        )
        finding.hint, finding.diagnosis["stage"] = hint, stage
        finding.details |= {"prompt": _clipped(self.shown_text or self.expected or ""), "output": self.said}
        finding.details["caveat"] = ""  # no floor decides a stage
        sent: dict[str, Any] = {"path": self.exchange.path, "body": self.exchange.body}
        if shown := probe.pop("shown", None):
            sent = asdict(shown)
        if probe and sent["path"].startswith(("/v1/", "/apply-template", "/tokenize")):
            finding.details[connection.PROBE] = sent | probe
        return finding

    @property
    def said(self) -> str:
        calls = "".join(f"{call.name}({call.arguments})" for call in self.choice.tool_calls)
        return self.choice.reasoning + self.choice.content + calls

    @property
    def same_tokens(self) -> dict[str, Any]:
        """For a probe that holds only while the model generates the same."""
        return {"given": {"names": self.response.observed("names")}} if self.choice.logprobs else {}

    def token_text(self, token: int) -> str:
        with contextlib.suppress(LookupError):
            if self.spec and BROKEN not in (text := self.spec.decode([token])):
                return f"{text!r} (id {token})"
        return f"id {token}"


def _clipped(text: str) -> str:
    return text if len(text) <= 2000 else f"{text[:1000]}\u2026{text[-1000:]}"
