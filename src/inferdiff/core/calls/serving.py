"""The calls on token ids that only a server takes: a schedule of requests, and the scores of a prompt."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from inferdiff.core.calls.base import Call
from inferdiff.core.prompt import Prompt, TokenPrompt
from inferdiff.core.trace import Tokens


@dataclass(frozen=True)
class ScheduledRequest:
    """One of several requests that are under way together."""

    prompt: Tokens
    new_tokens: int
    delay: float = 0.0
    """Seconds by which it starts later than the others."""
    hang_up: int | None = None
    """The client closes the connection after this many pieces of the stream."""
    lora: str | None = None
    """The server's name for the LoRA adapter that it asks for."""
    streamed: bool = False
    sampled: bool = False
    """It draws its tokens, with a penalty. Its reply is not judged: what counts is what it does to the others."""
    waits: bool = False
    """Whether it and those after it start only when all before it have ended."""


@dataclass(frozen=True)
class Schedule(Call):
    """Requests that share the server's cache, and overlap in time. It is answered with ``ScheduleReplies``."""

    method = "schedule"
    requests: tuple[ScheduledRequest, ...]

    def rows(self, result: Any) -> list[list[Any]]:
        return [[reply] if reply else [] for reply in result.replies]

    @property
    def all_prompts(self) -> list[Prompt]:
        return [TokenPrompt(request.prompt) for request in self.requests]


@dataclass(frozen=True)
class SendAlone(Call):
    """The control for one request of a schedule: by itself, whole, greedy and from an empty cache."""

    method = "send_alone"
    is_plain = True
    request: ScheduledRequest


@dataclass(frozen=True)
class ScorePrompt(Call):
    """The log-probability and the rank of each token of a prompt. It is answered with ``PromptScores``."""

    method = "prompt_scores"
    prompt: TokenPrompt
