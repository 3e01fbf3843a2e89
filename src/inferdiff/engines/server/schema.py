"""The JSON of a reply in OpenAI's API, for chat and completions alike, with the fields that servers add to it.

Unknown fields are ignored, and a number may come as a string. A field is ``Any`` where a wrong value is for a check to
report, and not for the parser.
"""

from __future__ import annotations

from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType

Logprob = float | None
"""JSON has no NaN, so servers send ``null`` for it."""
Byte = Annotated[int, Meta(ge=0, le=255)]


class Token(Struct):
    """A token with its log-probability, as the chat endpoint lists it. llama-server lists completions so too."""

    logprob: Logprob
    token: str | UnsetType | None = UNSET
    """Its text. vLLM can put ``token_id:123`` here."""
    id: int | UnsetType = UNSET
    bytes: list[Byte] | None = None


class ChosenToken(Token):
    top_logprobs: list[Token] | None = None


class Logprobs(Struct):
    """Either ``content``, or the three parallel lists of the completions endpoint."""

    content: list[ChosenToken] | None = None
    tokens: list[Any] | None = None
    """Their texts. They are read only where ``token_logprobs`` has a score."""
    token_logprobs: list[Logprob] | None = None
    top_logprobs: list[dict[str, Logprob] | None] | None = None


class PromptLogprob(Struct):
    logprob: Logprob
    rank: int | None = None


class Function(Struct):
    name: str | None = None
    arguments: str | None = None


class ToolCall(Struct):
    index: int | None = None
    id: Any = None
    type: Any = None
    function: Function | None = None


class Message(Struct):
    role: Any = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None


class Choice(Struct):
    """One choice of a whole reply, or the part of it that one chunk of a stream holds."""

    index: Any = UNSET
    text: str | None = ""
    message: Message | None = None
    delta: Message | None = None
    finish_reason: Any = None
    logprobs: Logprobs | None = None
    token_ids: list[Any] | None = None
    """Of vLLM and SGLang."""
    prompt_token_ids: Any = None
    """Of vLLM."""
    prompt_logprobs: list[dict[int, PromptLogprob] | None] | None = None
    """Of vLLM: the likeliest tokens at each position of the prompt. The first position has none."""

    @property
    def listed_tokens(self) -> list[ChosenToken]:
        """The entries of ``logprobs.content``."""
        return (self.logprobs.content if self.logprobs else None) or []


class PromptTokensDetails(Struct):
    cached_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: PromptTokensDetails | None = None


class Timings(Struct):
    """llama-server's account of its work on a request."""

    prompt_n: int
    """The tokens of the prompt that did not come from the cache."""
    prompt_ms: float
    predicted_ms: float


class Chunk(Struct):
    """A whole reply, or one event of a streamed one."""

    choices: list[Choice | None] | None = None
    usage: Usage | None = None
    system_fingerprint: Any = None
    timings: Any = None
    """Of llama-server. Only the chunk with the usage is sure to hold all fields of ``Timings``."""
    prompt_token_ids: Any = None
    """Of vLLM's chat endpoint."""
    prompt_text: Any = None
    """Of vLLM's chat endpoint."""

    def __post_init__(self) -> None:
        if self.usage == Usage():
            self.usage = None

    @property
    def given_choices(self) -> list[Choice]:
        """The choices that are neither ``null`` nor ``{}``."""
        return [choice for choice in self.choices or () if choice and choice != Choice()]
