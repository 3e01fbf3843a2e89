"""A server's response to a chat or completions request, with the pieces of a stream joined."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class TokenLogprob:
    """A token in a reply's log-probabilities. Its name is its id where the server gives that, and else its text."""

    token: int | str
    logprob: float
    top: list[tuple[int | str, float]]
    raw_bytes: bytes = b""
    """llama-server adds the bytes of the tokens before it that it does not list."""
    texts: Mapping[int, str] = field(default_factory=dict)
    """The text that the server gives beside each id, for this token and the top ones."""
    spellings: Mapping[int, bytes] = field(default_factory=dict)
    """Likewise the bytes."""


@dataclass
class ToolCall:
    index: int
    """Its place in a whole reply, or the number by which a stream's pieces are joined."""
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
    logprobs: list[TokenLogprob] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    """All ids, if the server gives them apart from the log-probabilities."""


@dataclass
class ChatResponse:
    choices: list[Choice] = field(default_factory=list)
    prompt_tokens: int | None = None
    new_tokens: int | None = None
    total_tokens: int | None = None
    prompt_ids: list[int] | None = None
    prompt_text: str | None = None

    @property
    def lists_too_few(self) -> bool:
        """Ollama drops a token that starts no character, and only its count shows that.

        Its end token is left out too or, if the reply comes from llama-server, listed without a text.
        """
        choice = self.choices[0]
        hides_its_end = choice.finish != "length" and self.observed("names")[-1:] != [""]
        return len(choice.logprobs) < (self.new_tokens or 0) - hides_its_end

    def observed(self, name: str) -> Any:
        """A field of the reply or of its first choice, as JSON data. ``names`` are those of the listed tokens."""
        choice = self.choices[0]
        if name == "names":
            return [step.token for step in choice.logprobs]
        if name == "calls":
            return [[call.name, call.arguments] for call in choice.tool_calls]
        if name.startswith("call_"):
            return [getattr(call, name.removeprefix("call_")) for call in choice.tool_calls]
        return getattr(self if hasattr(self, name) else choice, name)
