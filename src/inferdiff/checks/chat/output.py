"""The tokens that the model generated for one choice of a reply, as far as the reply lets them be known."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from inferdiff.core.responses import ChatResponse, Choice
from inferdiff.core.serving import ServerInfo
from inferdiff.core.trace import Tokens
from inferdiff.models.chat_spec import ChatSpec

UNDERFLOW = -80.0
"""Below this log-probability, a float32 probability loses its digits."""


class Output:
    """A reply names each token by its id or by its text, and some servers leave tokens out."""

    def __init__(self, response: ChatResponse, choice: Choice, spec: ChatSpec | None, server: ServerInfo) -> None:
        self._response = response
        self._choice = choice
        self._spec = spec
        self._server = server
        self._traits = server.traits

    # Its tokens

    def id_of(self, name: int | str) -> int | None:
        """The token that the reply calls by this id or text, if there is no doubt."""
        if isinstance(name, int):
            return name
        if not self._spec:
            return None
        if self._traits.decodes_tokens_alone and f" {name}" in self._spec.by_text and self._spec.adds_a_first_space:
            return None  # the token with the space loses that when it is decoded alone
        return self._spec.by_text.get(name)

    @cached_property
    def tokens(self) -> Tokens:
        """The ids, up to the first token that the reply leaves out, or names by a text that is no single token's."""
        if self._choice.token_ids:
            return tuple(self._choice.token_ids)
        if self._has_unmarked_gaps:
            return ()
        tokens = []
        for step in self._choice.logprobs:
            token = self.id_of(step.token)
            if token is None or self._follows_a_gap(token, step.raw_bytes):
                break
            tokens.append(token)
        return tuple(tokens)

    @property
    def _has_unmarked_gaps(self) -> bool:
        response = self._response
        return len(response.choices) == 1 and response.lists_too_few and self._server.is_of_a_text_only_kind

    def _follows_a_gap(self, token: int, raw_bytes: bytes) -> bool:
        """Whether a listed token also has the bytes of tokens before it that are not listed."""
        if not self._traits.skips_partial_characters or raw_bytes.isascii():
            return False
        return not self._spec or raw_bytes.decode(errors="replace") != self._spec.decode([token])

    @property
    def is_whole(self) -> bool:
        """Whether ``tokens`` are all that were generated, but perhaps for an end token."""
        if self._choice.token_ids:
            return True
        return 0 < len(self.tokens) == len(self._choice.logprobs) and not self._response.lists_too_few

    # Its text

    @property
    def raw_text(self) -> str | None:
        """The text of all tokens before any parser, without control tokens."""
        if self._spec and self.is_whole:
            return self._spec.decode(self.tokens, control=False)
        if self._traits.skips_partial_characters and self._choice.logprobs:
            return b"".join(step.raw_bytes for step in self._choice.logprobs).decode(errors="replace")
        return None

    @property
    def generated_text(self) -> str:
        """All that the model wrote before its end token, with control tokens if their ids are known."""
        if self._spec and self.is_whole:
            return self._spec.decode([token for token in self.tokens if token not in self._spec.end_tokens])
        return self.parsed_text if self.raw_text is None else self.raw_text

    @property
    def parsed_text(self) -> str:
        """The reasoning, the content and the tool calls that the server's parsers gave, as one text."""
        tool_calls = "".join(f"{call.name}({call.arguments})" for call in self._choice.tool_calls)
        return self._choice.reasoning + self._choice.content + tool_calls

    # Its scores

    def scores_at(self, position: int) -> dict[int, float]:
        """The top scores at a position and the chosen token's, as far as their ids are known, the best first."""
        if position >= len(self._choice.logprobs):
            return {}
        step = self._choice.logprobs[position]
        return self.by_id([*step.top, (step.token, step.logprob)])

    def by_id(self, scores: Iterable[tuple[int | str, float]]) -> dict[int, float]:
        """The scores by token id, without those of unknown tokens and those that have lost their digits."""
        known = {}
        for name, score in scores:
            token = self.id_of(name)
            if token is not None and not score < UNDERFLOW:
                known[token] = score
        return known
