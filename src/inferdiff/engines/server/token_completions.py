"""Greedy completions from a server that takes a prompt of token ids, and names its tokens by their ids."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from inferdiff.core.errors import Breach, Crash, Finding, NoOutput, NotRun
from inferdiff.core.interfaces import forced_pass
from inferdiff.core.probe import PROBE, Probe
from inferdiff.core.responses import PromptScore, TokenLogprob
from inferdiff.core.serving import TOP, Reply
from inferdiff.core.trace import Greedy, Precision
from inferdiff.engines.server import consistency, failures
from inferdiff.engines.server.completions import NO_PROMPT_SCORES, Completions, as_arrays, features_of
from inferdiff.engines.server.connection import Connection
from inferdiff.engines.server.dialects.base import COMPLETIONS, Body
from inferdiff.engines.server.dialects.llamacpp import FORCE_A_LISTED_TOKEN
from inferdiff.engines.server.dialects.mixins import TakesTokenIds
from inferdiff.engines.server.gaps import Output, fill_gaps
from inferdiff.engines.server.replies import Completion
from inferdiff.engines.server.stepping import Step
from inferdiff.engines.server.token_replies import WithoutIds, read_completion
from inferdiff.engines.server.transport import HttpReply

_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_ON_THEIR_OWN = ("alone", "streamed")
"""The paths on which no other request is under way, so that a script can send one again."""
_LONGEST_REASON = 2000
_TOP_IN_A_GAP = 20
"""How many of the likeliest tokens are searched for one that a reply does not list."""


class TokenCompletions(Completions):
    """Each reply is held to its request, itself and the model's tokenizer, before its scores are judged."""

    def __init__(self, connection: Connection, precision: Precision, vocabulary: int) -> None:
        super().__init__(connection, precision, vocabulary)
        assert isinstance(connection.dialect, TakesTokenIds)
        self._dialect = connection.dialect
        # The server has answered a plain request before any check.
        self._answered_features.add(features_of(self._dialect.greedy_request(self.served, [], 0)))

    def body(self, prompt: Sequence[int], settings: Greedy, *, streamed: bool = False) -> Body:
        body = self._dialect.greedy_request(self.served, [*prompt, *settings.prefix], settings.new_tokens)
        body |= self._dialect.cold_fields(stops_at_end_token=bool(settings.end_tokens))
        body |= self.client.workaround_fields(COMPLETIONS)
        if streamed:
            body |= _STREAMED
        return body

    def size(self, body: Body) -> int:
        return len(body["prompt"]) + int(body["max_tokens"])

    def shared_cache_fields(self, salt: str) -> Body:
        return self._dialect.shared_cache_fields(salt) if self.served.caches_prompts else {}

    def in_a_row_fields(self, salt: str, *, first: bool) -> Body:
        return self._dialect.in_a_row_fields(salt, first=first)

    def prefill(self, tokens: Sequence[int], scored: int, attention: str | None) -> Reply:
        """In one request, if the server has vLLM's ``prompt_logprobs``. The last position is a generated token's."""
        if not self.traits.scores_prompts:
            return super().prefill(tokens, scored, attention)
        prompt, following, settings = forced_pass(tokens, scored, attention, False)
        body = self.body(tokens, Greedy(1)) | {"prompt_logprobs": TOP}
        completion = self.send(body)
        trace = self.trace(tokens, Greedy(1), body, completion, "prompt log-probabilities")
        generated = completion.choice.logprobs[0]
        prompt_rows = [_without_ranks(scores) for scores in completion.choice.prompt_logprobs]
        top_rows = [row[:TOP] for row in (*prompt_rows, generated.top_by_id)]
        if len(top_rows) != len(tokens) or min(map(len, top_rows)) < TOP:
            raise NotRun(NO_PROMPT_SCORES)
        self._require_known(token for row in top_rows for token, _ in row)
        logprobs = [dict(row).get(token) for token, row in zip(tokens[1:], prompt_rows, strict=True)]
        if None in logprobs:
            raise failures.empty("log-probability for a token of its prompt")
        logprobs.append(generated.logprob)
        return replace(
            trace,
            prompt=prompt,
            tokens=(*following[:-1], trace.tokens[0]),
            settings=settings,
            top=as_arrays(top_rows[-len(following) :]),
            logprobs=np.array(logprobs[-len(following) :]),
            text="",
        )

    def prompt_scores(self, tokens: Sequence[int]) -> list[list[PromptScore]]:
        body = self.body(tokens, Greedy(1)) | {"prompt_logprobs": TOP}
        return self.send(body).choice.prompt_logprobs

    def _step(self, prompt: Sequence[int], body: Body, following: int | None) -> Step:
        forcing = {} if following is None else self._dialect.forcing_fields(following)
        try:
            listed = self._first_step(prompt, body | forcing)
        except Crash as crash:
            if not (
                forcing and any(workaround.tag in crash.tags for workaround in self.connection.dialect.workarounds)
            ):
                raise
            listed = None  # it fails on a token that is a part of a character
        if listed is None and self.traits.skips_partial_characters:
            listed = self._first_step(prompt, body | FORCE_A_LISTED_TOKEN)
        return Step.of(listed, following)

    def _first_step(self, prompt: Sequence[int], body: Body) -> TokenLogprob | None:
        """The first token of the reply, or ``None`` if the server does not list it."""
        try:
            completion = self.send(body)
        except NoOutput:
            return None
        self._require_same_prompt(prompt, completion)
        steps = completion.choice.logprobs
        if not steps:
            return None
        self._require_known([steps[0].token_id, *dict(steps[0].top_by_id)])
        return steps[0]

    def _read(self, reply: HttpReply, *, streamed: bool) -> Completion:
        try:
            return read_completion(self.client, reply, streamed=streamed)
        except WithoutIds:  # the server's first reply had ids
            raise failures.empty("token ids") from None

    def _output_of(self, body: Body, completion: Completion) -> Output:
        listed = completion.choice.logprobs
        if not self.traits.skips_partial_characters:
            return Output(listed)
        # A wrong count must not cost a request for each token that it claims.
        generated = min(completion.response.new_tokens or 0, body["max_tokens"] + 1)
        return fill_gaps(listed, generated, functools.partial(self._ask_next_step, body))

    def _require_consistent(self, body: Body, completion: Completion, output: Output, path: str) -> None:
        case = consistency.Case(
            body["prompt"], body["max_tokens"], completion, output, self.traits, self.read_spec(), self.served.context
        )
        for tag, contradiction in consistency.contradictions(case):
            if tag in self.client.reported:
                continue
            finding = self._finding(tag, contradiction.sentence, path)
            may_be_cached = body.get("cache_prompt") or completion.response.cached_tokens
            if contradiction.field and path in _ON_THEIR_OWN and not may_be_cached:
                probe = self._probe(body, case, contradiction.field)
                if probe:
                    finding.details[PROBE] = probe.to_json()
            raise finding

    def _finding(self, tag: str, sentence: str, path: str) -> Finding:
        printable = "".join(filter(str.isprintable, self.client.key.redact(sentence)))
        finding = Finding("reply", Breach(tag, printable[:_LONGEST_REASON]), f"A request on token ids ({path}): ")
        finding.hint = "Other replies may have the same fault. Later checks do not repeat it, and judge their scores."
        finding.details["caveat"] = ""  # no floor decides this
        return finding

    def _probe(self, body: Body, case: consistency.Case, field: str) -> Probe | None:
        """How a script sees that this field is wrong, if it can tell that from one reply."""
        response = case.completion.response
        actual = response.observed(field)
        if field == "prompt_tokens":
            return Probe(self.path, body, field, right=[len(case.prompt)])
        if field == "total_tokens":
            # Only a whole output confirms the count of new tokens, so that the sum is what is wrong.
            return Probe(self.path, body, field, wrong=actual) if actual is None or case.output.is_whole else None
        # The other fields follow from the tokens. If some of those were lost, the field itself may be right.
        has_all_tokens = case.output.is_whole and len(case.output.steps) == case.max_tokens
        holds_the_key = isinstance(actual, str) and self.client.key.redact(actual) != actual
        if not has_all_tokens or not self.traits.lists_top_ids or holds_the_key:
            return None
        return Probe(self.path, body, field, wrong=actual, given={"names": response.observed("names")})

    def _ask_next_step(self, sent: Body, output: list[int]) -> TokenLogprob:
        """The scores that llama-server gives after a request's prompt and this output, with the same adapter.

        The scores are those before sampling, so forcing a token that will be listed changes none.
        """
        tokens = [*sent["prompt"], *output]
        if "n_discard" in sent and len(tokens) >= (self.served.context or 0):  # as the server has shifted its context
            del tokens[sent["n_keep"] : sent["n_keep"] + sent["n_discard"]]
        body = self._dialect.greedy_request(self.served, tokens, 1)
        body |= {"logprobs": _TOP_IN_A_GAP, **FORCE_A_LISTED_TOKEN}
        if "lora" in sent:
            body["lora"] = sent["lora"]
        steps = self.send(body).choice.logprobs
        if not steps or not steps[0].top:
            raise failures.empty("log-probabilities")
        return steps[0]


def _without_ranks(scores: list[PromptScore]) -> list[tuple[int, float]]:
    return [(token, logprob) for token, logprob, _ in scores]
