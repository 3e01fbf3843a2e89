"""Greedy completions on prompts of token ids: the request, its reply, and the trace that the judge gets."""

from __future__ import annotations

import copy
import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from inferdiff.core.errors import Breach, Finding, NotRun, Refused, UsageError
from inferdiff.core.interfaces import forced_pass
from inferdiff.core.trace import Greedy, Precision, Trace
from inferdiff.engines.server import consistency, failures, gaps
from inferdiff.engines.server.client import Answer
from inferdiff.engines.server.connection import Connection
from inferdiff.engines.server.dialects.llamacpp import LISTED
from inferdiff.engines.server.dialects.openai import TOP
from inferdiff.engines.server.replies import FINISHED, PATH, Completion, Step, WithoutIds, read
from inferdiff.models.chat_spec import ChatSpec

_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_LONGEST_REASON = 2000
_VARYING = ("prompt", "max_tokens", "cache_salt")
"""Requests that differ only in these fields use the same features."""


@dataclass(frozen=True, eq=False)
class Reply(Trace):
    text: str = ""
    asked_apart: tuple[int, ...] = ()
    """The positions whose scores come from requests of their own."""
    body: dict[str, Any] = field(default_factory=dict)
    """The request."""


class Completions:
    """Sends greedy requests on token ids to one server, checks each reply, and turns it into a trace."""

    path = PATH

    def __init__(self, connection: Connection, precision: Precision, vocabulary: int) -> None:
        self.connection, self.precision, self.vocabulary = connection, precision, vocabulary
        self.served, self.client, self.dialect = connection.served, connection.client, connection.dialect
        served = self.served
        self.traits = connection.traits
        self.read_spec: Callable[[], ChatSpec | None] = lambda: None
        """What the model's own files say of its text."""
        self._unreported = served.first_failure
        self._answered = {_features_of(self.dialect.plain(served, [], 0))}
        """The features of the requests that the server has answered. A plain one came before any check."""

    def id_of(self, text: str) -> int | None:
        """The token that a reply names by this text, if there is no doubt."""
        if not (spec := self.read_spec()):
            return None
        if self.traits.decodes_tokens_alone and f" {text}" in spec.by_text and self._loses_a_first_space:
            return None
        return spec.by_text.get(text)

    @functools.cached_property
    def _loses_a_first_space(self) -> bool:
        """A tokenizer that puts a space before a text takes one from the start of whatever it decodes."""
        spec = self.read_spec()
        return spec is not None and spec.decode(spec.encode("a")) != "a"

    def prefill(self, tokens: Sequence[int], scored: int, attention: str | None) -> Reply:
        """From vLLM's ``prompt_logprobs``. The last position is that of one generated token."""
        prompt, following, settings = forced_pass(tokens, scored, attention, False)
        body = self.body(tokens, Greedy(1)) | {"prompt_logprobs": TOP}
        found = self.send(body)
        last = self.trace(tokens, Greedy(1), body, found, "prompt log-probabilities")
        rows = [each[:TOP] for each in (*found.of_the_prompt, found.steps[0].top)]
        if len(rows) != len(tokens) or min(map(len, rows)) < TOP:
            raise NotRun("the server does not list the likeliest tokens at each position of a prompt")
        self._require_known_steps([Step(0, 0.0, row) for row in rows])
        top = np.array(rows[-len(following) :])
        own = [dict(row).get(token) for token, row in zip(tokens[1:], found.of_the_prompt, strict=True)]
        if None in own:
            raise failures.empty("log-probability for a token of its prompt")
        return replace(
            last,
            prompt=prompt,
            tokens=(*following[:-1], last.tokens[0]),
            settings=settings,
            top=(top[..., 0].astype(np.int64), top[..., 1]),
            logprobs=np.array([*own, found.steps[0].logprob][-len(following) :]),
            text="",
        )

    def prompt_scores(self, tokens: Sequence[int]) -> list[list[tuple[int, float, int]]]:
        """At each position but the first: the likeliest tokens and the prompt's own, with their scores and ranks."""
        return self.send(self.body(tokens, Greedy(1)) | {"prompt_logprobs": TOP}).prompt_ranks

    def body(self, prompt: Sequence[int], settings: Greedy, *, streamed: bool = False) -> dict[str, Any]:
        body = self.dialect.plain(self.served, [*prompt, *settings.prefix], settings.new_tokens)
        body |= self.dialect.cold(ends=bool(settings.end_tokens)) | self.client.workaround_fields(PATH)
        return body | (_STREAMED if streamed else {})

    def shared_cache_fields(self, salt: str) -> dict[str, Any]:
        """The fields with which requests of one salt may share a cache."""
        return {} if self.served.without_ids else self.dialect.sharing(salt)

    def in_a_row_fields(self, salt: str, *, first: bool) -> dict[str, Any]:
        """The fields with which each request finds the cache of the one before, which is empty for the first."""
        return self.dialect.in_a_row(salt, first=first)

    def size(self, body: dict[str, Any]) -> int:
        """The tokens of a request's prompt, and as many as it allows for the reply."""
        return len(body["prompt"]) + int(body["max_tokens"])

    def send(self, body: dict[str, Any]) -> Completion:
        """Only a request that has a new feature, or is too large, may be refused."""
        features = _features_of(body)
        try:
            answer = self.client.ask(self.path, body, self.size(body))
            found = self._read(answer, streamed=bool(body.get("stream")))
        except Refused as refusal:
            if features in self._answered and not failures.is_for_its_size(refusal):
                raise failures.without_cause(refusal) from None
            raise
        except WithoutIds:  # its first reply had some
            raise failures.empty("token ids") from None
        self._answered.add(features)
        return found

    def _read(self, answer: Answer, *, streamed: bool) -> Completion:
        return read(self.client, answer, streamed=streamed)

    def trace(
        self, prompt: Sequence[int], settings: Greedy, body: dict[str, Any], found: Completion, path: str
    ) -> Reply:
        if failure := self._unreported:
            self._unreported = None
            raise copy.copy(failure)
        if found.finish not in FINISHED and not self.traits.lists_usage_and_end_token:  # it may have reasons of its own
            raise NotRun(f"the server's reply was cut off ({self.client.shown(found.finish)})")
        steps, whole = found.steps, True
        if self.traits.skips_partial_characters:
            within_reason = replace(found, new_tokens=min(found.new_tokens or 0, settings.new_tokens + 1))
            steps, whole = gaps.filled(within_reason, lambda output: self._next_step(body, output))
        if not steps:  # its first reply had some
            raise failures.empty("log-probabilities" if found.text else "text")
        self._require_known_steps(steps)
        for breach in self._breaches(body, found, steps, is_whole=whole):
            if breach.tag not in self.client.reported:
                raise self._finding(breach, path)
        if found.prompt_tokens not in (None, given := len(body["prompt"])):
            raise NotRun(f"the server changed the prompt: it counts {found.prompt_tokens:,} tokens for {given:,}")
        steps = steps[: next((at + 1 for at, step in enumerate(steps) if step.token in settings.end_tokens), None)]
        tokens = tuple(step.token for step in steps)
        if not whole or (found.finish == "stop" and 0 < len(tokens) < settings.new_tokens):
            settings = replace(settings, new_tokens=len(tokens))  # a server has end tokens of its own
        apart = tuple(at for at, step in enumerate(steps) if step.asked_apart)
        counts = (sum(not score < consistency.UNDERFLOW for _, score in step.top[:TOP]) for step in steps)
        top = np.array([step.top[:count] for step in steps]) if (count := min(counts, default=0)) else None
        return Reply(
            tuple(prompt),
            tokens,
            settings,
            self.precision,
            top=None if top is None else (top[..., 0].astype(np.int64), top[..., 1]),
            logprobs=np.array([step.logprob for step in steps]),
            path=path + ", some steps asked apart" * bool(apart),
            text=self.client.key.hidden_in(found.text),
            asked_apart=apart,
            body=body,
        )

    def _breaches(
        self, body: dict[str, Any], found: Completion, steps: Sequence[Step], *, is_whole: bool
    ) -> Iterator[Breach]:
        prompt, max_tokens, spec = body["prompt"], body["max_tokens"], self.read_spec()
        return consistency.breaches(consistency.Exchange(prompt, max_tokens, found, steps, is_whole, self.traits, spec))

    def _finding(self, breach: Breach, path: str) -> Finding:
        sentence = self.client.key.hidden_in(breach.sentence)
        sentence = "".join(filter(str.isprintable, sentence))[:_LONGEST_REASON]
        finding = Finding("reply", Breach(breach.tag, sentence), f"A request on token ids ({path}): ")
        finding.hint = "Other replies may have the same fault. Later checks do not repeat it, and judge their scores."
        finding.details["caveat"] = ""  # no floor decides this
        return finding

    def _next_step(self, sent: dict[str, Any], output: list[int]) -> Step:
        """The scores are those before sampling, so forcing a token that will be listed changes none."""
        body = self.dialect.plain(self.served, [*sent["prompt"], *output], 1) | {"logprobs": 20} | LISTED
        body |= {name: sent[name] for name in self.dialect.with_lora(self.served, "")}
        steps = self.send(body).steps
        if not steps or not steps[0].top:
            raise failures.empty("log-probabilities")
        return steps[0]

    def _require_known_steps(self, steps: Sequence[Step]) -> None:
        self.require_known(token for step in steps for token in (step.token, *dict(step.top)))

    def require_known(self, tokens: Iterable[int]) -> None:
        if (unknown := next((token for token in tokens if not 0 <= token < self.vocabulary), None)) is not None:
            raise UsageError(
                f"{self.served.name} serves another model: it gives token id {unknown:,}, and the reference has "
                f"{self.vocabulary:,} tokens."
            )


def _features_of(body: dict[str, Any]) -> str:
    return json.dumps({name: None if name in _VARYING else value for name, value in body.items()}, sort_keys=True)


def overlapped(replies: Sequence[Completion]) -> bool:
    """Whether the server worked on two requests at once. That both were waiting does not show it."""
    if replies and all(reply.busy is not None for reply in replies):
        elapsed = max(reply.received for reply in replies) - min(reply.sent for reply in replies)
        return sum(reply.busy or 0.0 for reply in replies) > elapsed
    # One after the other, the first tokens of a reply may still come before the last of the reply before it.
    middles = [reply.arrivals[1:-1] for reply in replies if len(reply.arrivals) > 3]
    return any(one[0] < other[-1] and other[0] < one[-1] for one, other in itertools.combinations(middles, 2))
