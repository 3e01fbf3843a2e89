"""A server's response to a chat or completions request, with the chunks of a stream joined."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

FINISH_REASONS = ("stop", "length", "tool_calls")
"""The reasons for which a choice may rightly end."""
PromptScore = tuple[int, float, int]
"""A token's id, its log-probability at one position of the prompt, and the rank that the server gives it."""


@dataclass(frozen=True)
class TokenLogprob:
    """One generated token, with its log-probability and the likeliest tokens at its position."""

    token: int | str
    """Its id where the server gives that, and else its text."""
    logprob: float
    top: list[tuple[int | str, float]]
    """The likeliest tokens, named like ``token``, with their log-probabilities. The best comes first."""
    raw_bytes: bytes = b""
    """Its bytes. llama-server puts those of the tokens that it does not list before them."""
    texts: Mapping[int, str] = field(default_factory=dict)
    """The text that the server gives beside each id, for this token and the top ones."""
    spellings: Mapping[int, bytes] = field(default_factory=dict)
    """The bytes that the server gives beside each id, for this token and the top ones."""
    top_bytes: Mapping[int, bytes] = field(default_factory=dict)
    """The bytes that the server gives for each of the top tokens. They never include those of unlisted tokens."""

    @property
    def token_id(self) -> int:
        """The id of a token that is known to have one."""
        assert isinstance(self.token, int)
        return self.token

    @property
    def top_by_id(self) -> list[tuple[int, float]]:
        """Those of the top tokens that the server names by their ids."""
        return [(token, logprob) for token, logprob in self.top if isinstance(token, int)]

    @property
    def unlisted_bytes(self) -> bytes:
        """The bytes of the tokens just before this one that the response does not list."""
        if isinstance(self.token, int) and self.token in self.top_bytes:
            return self.raw_bytes.removesuffix(self.top_bytes[self.token])
        return b""


@dataclass
class ToolCall:
    index: int
    """Its place in a whole response, or the number by which a stream's chunks are joined."""
    name: str = ""
    arguments: str = ""
    id: str | None = None
    type: str | None = None


@dataclass
class Choice:
    index: int = 0
    role: str | None = None
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish: str | None = None
    """The finish reason."""
    logprobs: list[TokenLogprob] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    """The ids of all generated tokens, if the server gives them apart from the log-probabilities."""
    prompt_logprobs: list[list[PromptScore]] = field(default_factory=list)
    """If they were asked for: the likeliest tokens and the prompt's own, at each of its positions but the first."""


@dataclass
class ChatResponse:
    """The choices of a response and its usage. A count is ``None`` if the server does not give it."""

    choices: list[Choice] = field(default_factory=list)
    prompt_tokens: int | None = None
    new_tokens: int | None = None
    total_tokens: int | None = None
    prompt_ids: list[int] | None = None
    prompt_text: str | None = None
    cached_tokens: int | None = None

    @property
    def lists_too_few(self) -> bool:
        """Whether the first choice lists fewer tokens than the usage counts.

        Ollama drops a token that starts no character, and only its count shows that. Its end token is left out too
        or, if the response comes from llama-server, listed without a text.
        """
        choice = self.choices[0]
        lists_its_end = bool(choice.logprobs) and choice.logprobs[-1].token == ""
        expected = self.new_tokens or 0
        if choice.finish != "length" and not lists_its_end:
            expected -= 1
        return len(choice.logprobs) < expected

    def observed(self, name: str) -> Any:
        """A field of the response or of its first choice, as JSON data.

        Further names: ``names`` gives the listed tokens, ``indexes`` the index of each choice, ``calls`` the name and
        arguments of each tool call, and ``call_id`` and the like one field of each tool call.
        """
        choice = self.choices[0]
        if name == "names":
            return [step.token for step in choice.logprobs]
        if name == "indexes":
            return [choice.index for choice in self.choices]
        if name == "calls":
            return [[call.name, call.arguments] for call in choice.tool_calls]
        if name.startswith("call_"):
            return [getattr(call, name.removeprefix("call_")) for call in choice.tool_calls]
        return getattr(self if hasattr(self, name) else choice, name)
