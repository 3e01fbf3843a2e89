"""What checks know of a server: its calls, their results, and its few queries that send no prompt."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from inferdiff.core.calls import ChatSettings, ScheduledRequest
from inferdiff.core.errors import Finding, UsageError
from inferdiff.core.interfaces import EngineInfo
from inferdiff.core.probe import Probe
from inferdiff.core.prompt import ChatPrompt
from inferdiff.core.responses import ChatResponse, PromptScore
from inferdiff.core.sampler import Sampler
from inferdiff.core.server_traits import ServerTraits
from inferdiff.core.trace import Greedy, Precision, Trace

Value = TypeVar("Value")
FittingPenalties = Mapping[str, Sequence[float]]
"""The first penalty that would explain a server's tokens, if any does, with the usual values at which it would."""

TOP = 5
"""The likeliest tokens that a request asks for: as many as OpenAI's API allows, and as the judge is calibrated for."""
ANY_VOCABULARY = 1 << 19
"""The size that is assumed where neither the server nor a model tells it."""
IN_ANY_VOCABULARY = 256
"""Drawn prompts keep to the ids below this, where nothing tells how many tokens a model has."""
UNLISTED = -1
"""In a reply's ``top``, the id that fills a row in which the server listed fewer tokens, or none."""
MOVED_IN_THE_CACHE = "prefix from the cache, and tokens beyond it"
"""The path of a reply for which the server took more from its cache than a prefix."""
SHIFT = 64
"""A server that shifts a full context is asked to keep so many tokens at its start, and to drop as many after them."""


@dataclass(frozen=True, kw_only=True)
class ServerInfo(EngineInfo):
    """The facts about one running server. ``traits`` has those that hold for all servers of its kind."""

    name: str
    """Its URL as the user gave it."""
    kind: str
    """How a sentence names it, such as "llama-server"."""
    traits: ServerTraits
    precision: Precision
    stated_context: int | None
    """The context that the server itself reports. ``context`` may be the model's."""
    stated_vocabulary: int | None
    is_dense: bool
    """Whether its model is known to have no experts, whose ties would move single positions far."""
    takes_only_text: bool
    """Whether this server cannot be checked on token ids, for whatever reason."""
    is_of_a_text_only_kind: bool
    """Whether no server of its kind takes token ids. Such a one may drop a token from its list without a mark."""
    stated_defaults: Mapping[str, float]
    """The sampling settings that it says a request gets which names none."""
    loras: tuple[str, ...]
    """The names of the LoRA adapters that it has loaded."""

    def lora_name(self, folder: Path) -> str | None:
        """The server's name for its copy of the adapter in this folder, if it has one."""
        name = self.loras[0] if len(self.loras) == 1 else folder.resolve().name
        return name if name in self.loras else None

    def require_known(self, tokens: Iterable[int]) -> None:
        require_known(tokens, self.vocabulary, self.name)


def require_known(tokens: Iterable[int], vocabulary: int, server_name: str) -> None:
    """End the run if a server gives a token that the reference does not have."""
    for token in tokens:
        if not 0 <= token < vocabulary:
            raise UsageError(
                f"{server_name} serves another model: it gives token id {token:,}, and the reference has "
                f"{vocabulary:,} tokens."
            )


@dataclass(frozen=True, eq=False)
class Reply(Trace):
    """The trace of a server's greedy completion."""

    text: str = ""
    asked_apart: tuple[int, ...] = ()
    """The positions whose scores come from requests of their own."""
    body: dict[str, Any] = field(default_factory=dict)
    """The request."""
    counted_prompt: int | None = None
    """The length of that request's prompt, by the server's own count."""
    bounded: tuple[int, ...] = ()
    """Of given tokens: the positions at which ``logprobs`` has only an upper bound of the token's score."""
    unread: tuple[int, ...] = ()
    """Of given tokens: the positions of which nothing is known. They list no token, and their bound is 0."""


@dataclass(frozen=True)
class Exchange:
    """The result of a ``Chat``: the request as it was sent, and its response."""

    path: str
    body: dict[str, Any]
    response: ChatResponse


@dataclass(frozen=True)
class Shown(Generic[Value]):
    """What a server tells of a prompt in a request of its own."""

    value: Value
    probe: Probe
    """That request, and the keys under which its reply has the value."""


@dataclass(frozen=True)
class ScheduleReplies:
    """The result of a ``Schedule``."""

    replies: list[Reply | None]
    """One for each request. It is ``None`` if the request hangs up, samples, or gets no output."""
    overlapped: bool
    """Whether the server was seen to work on two of them at once."""


@dataclass(frozen=True)
class PromptScores:
    """The result of a ``ScorePrompt``."""

    rows: Sequence[Sequence[PromptScore]]
    """At each position but the first: the id, log-probability and rank of the likeliest tokens and the prompt's own."""


class Adviser(Protocol):
    """Reads a server's configuration. Each ``on_`` method adds the setting at fault to a finding's hint and tags."""

    def on_template(self, finding: Finding, prompt: ChatPrompt) -> None:
        """The server's text for this conversation is not the one that the model's template gives."""

    def on_penalty(self, finding: Finding, own: Sampler, fitting: FittingPenalties | None) -> None:
        """The server's penalties are not the model's ``own``. ``fitting`` is ``None`` if none could be tried."""

    def on_truncation(self, finding: Finding) -> None:
        """The server has answered a part of a prompt."""

    def why_seeds_are_ignored(self) -> str | None:
        """The reason, if the server as it is set up ignores a request's seed by design."""


class Server(Protocol):
    """An engine behind an HTTP API. ``core.calls`` describes each of its calls."""

    info: ServerInfo

    # Calls

    def generate(self, prompts: Sequence[Sequence[int]], settings: Greedy) -> list[Reply]: ...
    def prefill(self, tokens: Sequence[int], scored: int, attention: str | None) -> Reply: ...
    def stream(self, prompts: Sequence[Sequence[int]], settings: Greedy) -> list[Reply]: ...
    def crowd(self, prompts: Sequence[Sequence[int]], settings: Greedy) -> list[Reply]: ...
    def stagger(self, prompts: Sequence[Sequence[int]], settings: Greedy) -> list[Reply]: ...
    def reuse(self, shared: Sequence[int], endings: Sequence[Sequence[int]], settings: Greedy) -> list[Reply]: ...
    def schedule(self, requests: Sequence[ScheduledRequest]) -> ScheduleReplies: ...
    def send_alone(self, request: ScheduledRequest) -> Reply: ...
    def prompt_scores(self, prompt: Sequence[int]) -> PromptScores: ...
    def chat(self, prompt: Any, settings: ChatSettings) -> Exchange: ...
    def render_prompt(self, prompt: Any, settings: ChatSettings) -> Shown[str] | None: ...
    def tokenize_prompt(self, text: str) -> Shown[list[int]] | None: ...

    # Queries

    def chat_spec(self) -> Any:
        """The ``ChatSpec`` of the model's own files, or ``None`` if they are not at hand."""

    def adviser(self) -> Adviser: ...

    def requests_sent(self) -> int:
        """The number of requests that the current check has sent."""

    def hide_key(self, text: str) -> str:
        """The text without the API key. The tokens of a reply can spell a key that none of its fields has."""
