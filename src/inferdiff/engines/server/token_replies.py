"""Read the reply to a prompt of token ids, which must hold more than others: an id for each token, and whole counts."""

from __future__ import annotations

import re
from dataclasses import replace

import msgspec
from msgspec import UNSET

from inferdiff.core.errors import NotRun
from inferdiff.core.responses import Choice
from inferdiff.engines.server import failures, framing, schema
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.dialects.base import COMPLETIONS, Body, Dialect
from inferdiff.engines.server.joining import join
from inferdiff.engines.server.replies import (
    NOT_STREAMED,
    Completion,
    malformed_is_a_crash,
    read_chunks,
    require_finished,
)
from inferdiff.engines.server.transport import HttpReply

_VISIBLE_ASCII = re.compile(b"[!-~]")


class WithoutIds(NotRun):
    """The reply names its tokens by their text alone."""

    def __init__(self) -> None:
        super().__init__("the server names its tokens by their text alone, and the reference needs their ids")


def complete(client: Client, body: Body) -> Completion:
    """Send one request on token ids, and read its reply."""
    reply = client.send(COMPLETIONS, body, len(body["prompt"]) + body.get("max_tokens", 0))
    return read_completion(client, reply, streamed=bool(body.get("stream")))


def read_completion(client: Client, reply: HttpReply, *, streamed: bool) -> Completion:
    """A completion of one choice, whose tokens all have ids. Its text may echo the API key."""
    chunks, timing = read_chunks(client, Dialect(), reply, streamed=streamed)
    framing.require_declared_framing(reply, streamed=streamed)
    for chunk in chunks:
        _require_all_fields(chunk)
    with malformed_is_a_crash():
        response = join(map(_with_first_choice_only, chunks))
        timings = _final_timings(chunks)
    if not response.choices:
        raise failures.empty("completion")

    completion = Completion(response, chunks, timing, response.cached_tokens)
    _name_tokens_by_id(completion.choice)
    require_finished(client, completion.choice)
    if not completion.choice.content and _must_have_text(completion, streamed=streamed):
        raise failures.empty("text")
    if streamed and not framing.declares_events(reply):
        raise NotRun(NOT_STREAMED)
    if timings and response.prompt_tokens is not None:
        busy = (timings.prompt_ms + timings.predicted_ms) / 1000
        cached_tokens = response.prompt_tokens - timings.prompt_n
        return replace(completion, timing=replace(timing, busy=busy), cached_tokens=cached_tokens)
    return completion


def _require_all_fields(chunk: schema.Chunk) -> None:
    """Only llama-server lists a completion's tokens in ``logprobs.content``, and always with ids and bytes."""
    if chunk.usage and None in (chunk.usage.prompt_tokens, chunk.usage.completion_tokens):
        raise failures.unreadable()
    for part in chunk.given_choices:
        for chosen in part.listed_tokens:
            if chosen.id is UNSET:
                raise WithoutIds
            if chosen.bytes is None or chosen.top_logprobs is None:
                raise failures.unreadable()
            if any(rival.id is UNSET or rival.bytes is None for rival in chosen.top_logprobs):
                raise failures.unreadable()


def _with_first_choice_only(chunk: schema.Chunk) -> schema.Chunk:
    """One choice was asked for. A further one or a wrong index is for ``consistency`` to report."""
    choices = [msgspec.structs.replace(part, index=0) for part in chunk.given_choices[:1]]
    return msgspec.structs.replace(chunk, choices=choices)


def _final_timings(chunks: list[schema.Chunk]) -> schema.Timings | None:
    all_timings = [chunk.timings for chunk in chunks if chunk.usage and chunk.timings]
    return msgspec.convert(all_timings[-1], schema.Timings, strict=False) if all_timings else None


def _name_tokens_by_id(choice: Choice) -> None:
    """SGLang lists tokens by their text, and gives the ids of the chosen ones in ``token_ids``."""
    for position, step in enumerate(choice.logprobs):
        if isinstance(step.token, int):
            if len(step.top_by_id) < len(step.top):
                raise failures.unreadable()
        elif not choice.token_ids:
            raise WithoutIds
        elif position < len(choice.token_ids):
            choice.logprobs[position] = replace(step, token=choice.token_ids[position], top=[])
        else:
            raise failures.unreadable()


def _must_have_text(completion: Completion, *, streamed: bool) -> bool:
    """Whether the reply itself shows that an empty text is wrong. A reply of control tokens may rightly have none."""
    steps = completion.choice.logprobs
    if not steps and not completion.response.new_tokens:
        return True
    if not streamed and completion.choice_parts[0].text is None:
        return True
    return any(_VISIBLE_ASCII.search(step.raw_bytes) for step in steps)
