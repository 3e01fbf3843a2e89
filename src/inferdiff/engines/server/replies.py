"""Read a server's reply, whole or streamed, and raise the crash or the refusal that it amounts to, if any.

Every reply takes one way: ``framing`` splits it, the dialect respells it, ``schema`` types it and ``joining`` joins it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import msgspec

from inferdiff.core.errors import NoOutput, NotRun
from inferdiff.core.responses import FINISH_REASONS, ChatResponse, Choice
from inferdiff.engines.server import failures, framing, schema
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.dialects.base import Dialect
from inferdiff.engines.server.joining import join
from inferdiff.engines.server.key import Key
from inferdiff.engines.server.transport import HttpReply

NOT_STREAMED = "the server did not stream its reply"
_UNFINISHED = (None, "abort", "error")


@dataclass(frozen=True)
class Timing:
    """When a request was sent and answered, by ``time.monotonic()``."""

    sent: float
    received: float
    arrivals: list[float] = field(default_factory=list)
    """When each streamed chunk with a token came."""
    busy: float | None = None
    """Seconds that the server says it worked on the request, without the time in its queue."""


@dataclass(frozen=True)
class Completion:
    """A response, with the chunks that it was joined from and when they came."""

    response: ChatResponse
    chunks: list[schema.Chunk]
    timing: Timing
    cached_tokens: int | None = None
    """How many tokens of a prompt of ids came from the cache, if the server says."""

    @property
    def choice(self) -> Choice:
        return self.response.choices[0]

    @property
    def choice_parts(self) -> list[schema.Choice]:
        """The choices of all chunks, as the server sent them."""
        return [part for chunk in self.chunks for part in chunk.given_choices]


def read_response(client: Client, dialect: Dialect, reply: HttpReply, *, streamed: bool) -> Completion:
    """The reply to a request of messages or text. Its texts do not hold the API key."""
    chunks, timing = read_chunks(client, dialect, reply, streamed=streamed)
    with malformed_is_a_crash():
        response = join(chunks)
    if not response.choices or any(None in (chunk.choices or ()) for chunk in chunks):
        raise failures.empty("completion")
    for choice in response.choices:
        _require_no_loop(choice, dialect)
        require_finished(client, choice)
        if choice.finish not in FINISH_REASONS:
            choice.finish = client.sanitize(choice.finish)
            if not dialect.traits.has_known_reply_fields:  # a server of an unknown kind may have reasons of its own
                raise client.refusal(f"the server's reply was cut off ({choice.finish})")
    if streamed and len(chunks) < 2 and "stream" not in reply.content_type:
        raise NotRun(NOT_STREAMED)
    _hide_key(response, client.key)
    return Completion(response, chunks, timing)


def read_chunks(
    client: Client, dialect: Dialect, reply: HttpReply, *, streamed: bool
) -> tuple[list[schema.Chunk], Timing]:
    """The typed chunks of any reply. An error, in its status or in one of its chunks, is raised."""
    if not 200 <= reply.status < 300:
        raise client.failure(reply.status, reply.error_message)
    chunks = []
    arrivals = []
    with malformed_is_a_crash():
        for arrival, document in framing.documents(reply):
            if error := failures.error_in(document):
                raise client.failure(failures.status_in(error), failures.message_of(error))
            chunk = msgspec.convert(dialect.in_openai_shape(document), schema.Chunk, strict=False)
            chunks.append(chunk)
            if streamed and _lists_a_token(chunk):
                arrivals.append(arrival)
    return chunks, Timing(reply.sent, reply.received, arrivals)


@contextlib.contextmanager
def malformed_is_a_crash() -> Iterator[None]:
    """Turn the errors of reading JSON that has another shape than expected into a crash of the server."""
    try:
        yield
    except (msgspec.MsgspecError, AttributeError, LookupError, TypeError, ValueError, OverflowError):
        raise failures.unreadable() from None


def require_finished(client: Client, choice: Choice) -> None:
    """A choice that the server gave up is a crash, and one that a gateway filtered is a refusal."""
    if choice.finish in _UNFINISHED:
        raise failures.cut(choice.finish or "it names no reason")
    if choice.finish == "content_filter":
        raise client.refusal("the server's reply was cut off (content_filter)")


def _lists_a_token(chunk: schema.Chunk) -> bool:
    all_logprobs = [part.logprobs for part in chunk.given_choices if part.logprobs]
    return any(logprobs.content or logprobs.token_logprobs for logprobs in all_logprobs)


def _require_no_loop(choice: Choice, dialect: Dialect) -> None:
    """A server that gives a looping reply up by design has not crashed."""
    max_repeats = dialect.traits.max_repeats
    if choice.finish is not None or not max_repeats:
        return
    last_tokens = [str(step.token).strip() for step in choice.logprobs[-max_repeats:]]
    if len(last_tokens) == max_repeats and len(set(last_tokens)) == 1:
        raise NoOutput(f"{dialect.kind} gives a reply up once it repeats one token {max_repeats} times")


def _hide_key(response: ChatResponse, key: Key) -> None:
    redact = key.redact
    response.prompt_text = response.prompt_text and redact(response.prompt_text)
    for choice in response.choices:
        choice.content = redact(choice.content)
        choice.reasoning = redact(choice.reasoning)
        choice.role = choice.role and redact(choice.role)
        for call in choice.tool_calls:
            call.name = redact(call.name)
            call.arguments = redact(call.arguments)
            call.id = call.id and redact(call.id)
            call.type = call.type and redact(call.type)
        for position, step in enumerate(choice.logprobs):
            token = redact(step.token) if isinstance(step.token, str) else step.token
            texts = {token_id: key.redact_token(text) for token_id, text in step.texts.items()}
            choice.logprobs[position] = replace(step, token=token, texts=texts)
