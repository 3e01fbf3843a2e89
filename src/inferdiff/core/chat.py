"""A request as users send it, and the reply as they get it. Scripts include this source, so it needs only Python."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Ask:
    prompt: str | Sequence[int] | Sequence[Mapping[str, Any]]
    """Messages go to the chat endpoint, and text or ids to that of completions."""
    new_tokens: int
    sampling: Mapping[str, Any] = field(default_factory=lambda: {"temperature": 0})
    """Only the settings that the request names, by their names in ``Sampler``."""
    more: Mapping[str, Any] = field(default_factory=dict)
    """Further fields of OpenAI's API, such as ``tools``, ``stop`` and ``stream``."""
    top: int = 5

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt[0], Mapping)


@dataclass(frozen=True)
class Listed:
    """A token in a reply's log-probabilities. Its name is its id where the server gives that, and else its text."""

    name: int | str
    logprob: float
    top: list[tuple[int | str, float]]
    data: bytes = b""
    """llama-server adds the bytes of the tokens before it that it does not list."""


@dataclass
class Choice:
    content: str = ""
    reasoning: str = ""
    calls: list[list[str]] = field(default_factory=list)
    """The name and the arguments of each call of a tool."""
    finish: str | None = None
    listed: list[Listed] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    """All ids, if the server gives them apart from the log-probabilities."""


@dataclass
class Answered:
    choices: list[Choice] = field(default_factory=list)
    prompt_tokens: int | None = None
    new_tokens: int | None = None
    total_tokens: int | None = None
    prompt_ids: list[int] | None = None
    prompt_text: str | None = None

    @property
    def lists_too_few(self) -> bool:
        """Ollama drops a token that starts no character, and only its count shows that. An end token is not listed."""
        return len(self.choices[0].listed) < (self.new_tokens or 0) - (self.choices[0].finish != "length")

    def observed(self, name: str) -> Any:
        """A field of the reply or of its first choice. ``names`` are those of the listed tokens."""
        if name == "names":
            return [each.name for each in self.choices[0].listed]
        return getattr(self if hasattr(self, name) else self.choices[0], name)
