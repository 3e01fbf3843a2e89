"""The calls that reach a server as its users do, and those that ask what it made of their prompts."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from inferdiff.core.calls.base import Call
from inferdiff.core.prompt import ChatPrompt, Prompt, Tools
from inferdiff.core.sampler import Sampler
from inferdiff.core.settings import Settings


@dataclass(frozen=True)
class ChatSettings(Settings):
    """The fields of a request beside its prompt. One that is ``None`` is not sent, so the server's default applies."""

    max_tokens: int = field(metadata={"kept": True})
    """Shrinking does not lower it: finish reasons and parsers behave otherwise on a reply that is cut off."""
    top_logprobs: int = field(default=0, metadata={"kept": True})
    """With 0, the request asks for no log-probabilities at all."""
    stream: bool = field(default=False, metadata={"label": "streaming", "kept": True})
    stop: tuple[str, ...] = field(default=(), metadata={"label": "stop strings", "kept": True})
    tool_choice: str | None = field(default=None, metadata={"label": "tool_choice={!r}", "kept": True})
    response_format: dict[str, Any] | None = field(default=None, metadata={"label": "a response format", "kept": True})
    choices: int = field(default=1, metadata={"label": "several choices"})
    seed: int | None = field(default=None, metadata={"label": "a seed"})
    temperature: float | None = field(default=0, metadata={"label": "sampling"})
    top_k: int | None = field(default=None, metadata={"label": "top_k={}"})
    top_p: float | None = field(default=None, metadata={"label": "top_p={}"})
    min_p: float | None = field(default=None, metadata={"label": "min_p={}"})
    repetition_penalty: float | None = field(default=None, metadata={"label": "repetition_penalty={}"})
    presence_penalty: float | None = field(default=None, metadata={"label": "presence_penalty={}"})
    frequency_penalty: float | None = field(default=None, metadata={"label": "frequency_penalty={}"})
    logit_bias: tuple[tuple[int, float], ...] | None = field(default=None, metadata={"kept": True})

    @property
    def sampling(self) -> dict[str, Any]:
        """The settings of a ``Sampler`` that the request names, by their names there."""
        values = {name: getattr(self, name) for name in self.declared() if name in Sampler.declared()}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class Chat(Call):
    """One request that names only what a user's would. It is answered with an ``Exchange``.

    A ``ChatPrompt`` goes to the chat endpoint. A ``TextPrompt`` or ``TokenPrompt`` goes to that of completions.
    """

    method = "chat"
    is_plain = True
    prompt: Prompt
    settings: ChatSettings

    @property
    def is_conversation(self) -> bool:
        return isinstance(self.prompt, ChatPrompt)

    @property
    def tools(self) -> Tools | None:
        return self.prompt.tools if isinstance(self.prompt, ChatPrompt) else None

    def openai_fields(self) -> dict[str, Any]:
        """The optional fields of OpenAI's API that the request has, but for sampling and log-probabilities."""
        settings = self.settings
        optional = {
            "tools": self.tools or None,
            "tool_choice": settings.tool_choice,
            "response_format": settings.response_format,
            "stop": list(settings.stop) or None,
            "stream": settings.stream or None,
            "seed": settings.seed,
            "n": settings.choices if settings.choices > 1 else None,
        }
        return {name: value for name, value in optional.items() if value is not None}


@dataclass(frozen=True)
class _Lookup(Call):
    """Asks a server about a prompt. It is answered with a ``Shown``, or with ``None`` if the server does not tell."""

    def rows(self, result: Any) -> list[list[Any]]:
        return []  # a finding about a prompt belongs to the ``Chat`` that sent it


@dataclass(frozen=True)
class RenderPrompt(_Lookup):
    """The text that the server's chat template makes of a ``Chat`` with these arguments."""

    method = "render_prompt"
    prompt: ChatPrompt
    settings: ChatSettings


@dataclass(frozen=True)
class TokenizePrompt(_Lookup):
    """The ids that the server's tokenizer makes of a rendered prompt."""

    method = "tokenize_prompt"
    text: str
