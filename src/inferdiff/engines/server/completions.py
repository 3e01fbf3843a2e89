"""Greedy completions for prompts of token ids: the request, its reply, and the trace that the judge gets."""

from __future__ import annotations

import copy
import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from inferdiff.core.errors import NotRun, Refused
from inferdiff.core.interfaces import forced_pass
from inferdiff.core.responses import PromptScore, TokenLogprob
from inferdiff.core.serving import TOP, Reply, require_known
from inferdiff.core.trace import Greedy, Precision
from inferdiff.engines.server import consistency, failures
from inferdiff.engines.server.connection import Connection
from inferdiff.engines.server.dialects.base import COMPLETIONS, Body
from inferdiff.engines.server.gaps import Output
from inferdiff.engines.server.replies import Completion
from inferdiff.engines.server.stepping import Step, as_reply
from inferdiff.engines.server.transport import HttpReply
from inferdiff.models.chat_spec import ChatSpec

NO_PROMPT_SCORES = "the server does not list the likeliest tokens at each position of a prompt"
_VARYING = ("prompt", "max_tokens", "cache_salt", "logit_bias")
"""Requests that differ only in these fields use the same features."""


class Completions(ABC):
    """Sends greedy requests to one server, checks each reply, and turns it into a trace.

    ``TokenCompletions`` sends the prompt as token ids, and ``TextCompletions`` as text.
    """

    path = COMPLETIONS

    def __init__(self, connection: Connection, precision: Precision, vocabulary: int) -> None:
        self.connection = connection
        self.served = connection.served
        self.client = connection.client
        self.traits = connection.traits
        self.precision = precision
        self.vocabulary = vocabulary
        self.read_spec: Callable[[], ChatSpec | None] = lambda: None
        """Gives what the model's own files say of its text."""
        self._unreported_failure = self.served.first_failure
        self._answered_features: set[str] = set()
        """The features of the requests that the server has answered."""

    @abstractmethod
    def body(self, prompt: Sequence[int], settings: Greedy, *, streamed: bool = False) -> Body:
        """The request for a prompt. It starts from an empty cache, if the server can be told to."""

    @abstractmethod
    def size(self, body: Body) -> int:
        """The tokens of a request's prompt, and as many as it allows for the reply."""

    def shared_cache_fields(self, salt: str) -> Body:
        """The fields with which requests of one salt may share a cache."""
        return {}

    def in_a_row_fields(self, salt: str, *, first: bool) -> Body:
        """The fields with which each request finds the cache of the one before, which is empty for the first."""
        return {}

    def send(self, body: Body) -> Completion:
        """Send a request and read its reply. It may be refused only for a new feature or its size: else it crashes."""
        features = features_of(body)
        try:
            reply = self.client.send(self.path, body, self.size(body))
            completion = self._read(reply, streamed=bool(body.get("stream")))
        except Refused as refusal:
            if features in self._answered_features and not failures.is_for_its_size(refusal):
                raise failures.without_cause(refusal) from None
            raise
        self._answered_features.add(features)
        return completion

    def trace(self, prompt: Sequence[int], settings: Greedy, body: Body, completion: Completion, path: str) -> Reply:
        """The trace of a completion. One that contradicts its request or itself raises a finding."""
        output = self._checked_output(body, completion, path)
        steps = _through_the_end_token(output.steps, settings.end_tokens)
        # A server has end tokens of its own.
        has_stopped_early = completion.choice.finish == "stop" and len(steps) < settings.new_tokens
        if has_stopped_early or not output.is_whole:
            settings = replace(settings, new_tokens=len(steps))
        asked_apart = tuple(position for position in output.asked_apart if position < len(steps))
        top_count = min(map(_count_usable_scores, steps))
        return Reply(
            tuple(prompt),
            tuple(step.token_id for step in steps),
            settings,
            self.precision,
            top=as_arrays([step.top_by_id[:top_count] for step in steps]) if top_count else None,
            logprobs=np.array([step.logprob for step in steps]),
            path=f"{path}, some steps asked apart" if asked_apart else path,
            text=self.client.key.redact(completion.choice.content),
            asked_apart=asked_apart,
            body=body,
            counted_prompt=completion.response.prompt_tokens,
        )

    def prefill(self, tokens: Sequence[int], scored: int, attention: str | None) -> Reply:
        """The scores along these tokens, of which the last ``scored`` positions count."""
        salt = secrets.token_hex(16)
        prompt, following, settings = forced_pass(tokens, scored, attention, False)
        steps: list[Step] = []
        for position in range(len(following)):
            fed = tokens[: len(prompt) + position]
            body = self.body(fed, Greedy(1)) | self.in_a_row_fields(salt, first=not steps)
            is_last = len(fed) == len(tokens)
            steps.append(self._step(fed, body, None if is_last else following[position]))
        return as_reply(prompt, following, settings, self.precision, steps, body)

    @abstractmethod
    def _step(self, prompt: Sequence[int], body: Body, following: int | None) -> Step:
        """Send a request for one token, and read the scores of the ``following`` one, or else of the likeliest."""

    def prompt_scores(self, tokens: Sequence[int]) -> list[list[PromptScore]]:
        """At each position but the first: the likeliest tokens and the prompt's own, with their scores and ranks."""
        raise NotRun(NO_PROMPT_SCORES)

    def _require_known(self, tokens: Iterable[int]) -> None:
        require_known(tokens, self.vocabulary, self.served.name)

    @abstractmethod
    def _read(self, reply: HttpReply, *, streamed: bool) -> Completion:
        """The completion in a reply, with its tokens named by their ids."""

    @abstractmethod
    def _output_of(self, body: Body, completion: Completion) -> Output:
        """The tokens of a completion, with any that further requests must find out."""

    @abstractmethod
    def _require_consistent(self, body: Body, completion: Completion, output: Output, path: str) -> None:
        """Raise a finding if a completion contradicts its request or itself."""

    def _checked_output(self, body: Body, completion: Completion, path: str) -> Output:
        """All tokens of a completion, of which there is at least one. Raises whatever is wrong with the reply."""
        if failure := self._unreported_failure:
            self._unreported_failure = None
            raise copy.copy(failure)
        choice = completion.choice
        may_have_own_reasons = not self.traits.lists_usage_and_end_token
        if choice.finish not in consistency.FINISHED and may_have_own_reasons:
            raise NotRun(f"the server's reply was cut off ({self.client.sanitize(choice.finish)})")

        output = self._output_of(body, completion)
        if not output.steps:  # the server's first reply had log-probabilities
            raise failures.empty("log-probabilities" if choice.content else "text")
        for step in output.steps:
            self._require_known([step.token_id, *dict(step.top_by_id)])

        self._require_consistent(body, completion, output, path)
        self._require_same_prompt(body["prompt"], completion)
        return output

    def _require_same_prompt(self, sent: Sequence[int], completion: Completion) -> None:
        counted = completion.response.prompt_tokens
        if counted not in (None, len(sent)):
            raise NotRun(f"the server changed the prompt: it counts {counted:,} tokens for {len(sent):,}")


def features_of(body: Body) -> str:
    """A key that is the same for requests which ask the same features of a server."""
    return json.dumps({name: None if name in _VARYING else value for name, value in body.items()}, sort_keys=True)


def _through_the_end_token(steps: list[TokenLogprob], end_tokens: Sequence[int]) -> list[TokenLogprob]:
    for position, step in enumerate(steps):
        if step.token in end_tokens:
            return steps[: position + 1]
    return steps


def _count_usable_scores(step: TokenLogprob) -> int:
    """How many of a step's best scores do not underflow. A NaN counts, so that the judge sees it."""
    return sum(not score < consistency.UNDERFLOW for _, score in step.top_by_id[:TOP])


def as_arrays(rows: list[list[tuple[int, float]]]) -> tuple[np.ndarray, np.ndarray]:
    """Rows of tokens with their scores, as one array of the ids and one of the scores."""
    pairs = np.array(rows)
    return pairs[..., 0].astype(np.int64), pairs[..., 1]
