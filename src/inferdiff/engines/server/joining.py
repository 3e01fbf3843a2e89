"""Join the chunks of a reply into one response, as a client library does."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from msgspec import UNSET

from inferdiff.core.responses import ChatResponse, Choice, PromptScore, TokenLogprob, ToolCall
from inferdiff.engines.server import schema
from inferdiff.engines.server.served import as_token_ids

T = TypeVar("T")
_ID_PREFIX = "token_id:"
"""vLLM can name each token by its id, after this prefix."""


def join(chunks: Iterable[schema.Chunk]) -> ChatResponse:
    """The response that the chunks make together. Raises ``ValueError`` if their log-probabilities lack a part."""
    response = ChatResponse()
    choices: dict[int, Choice] = {}
    for chunk in chunks:
        for part in chunk.given_choices:
            index = int(part.index or 0)
            _extend_choice(choices.setdefault(index, Choice(index)), part)
        if chunk.prompt_token_ids:
            response.prompt_ids = as_token_ids(chunk.prompt_token_ids)
        if chunk.prompt_text and isinstance(chunk.prompt_text, str):
            response.prompt_text = chunk.prompt_text
        if chunk.usage:
            _set_usage(response, chunk.usage)
    response.choices = [choices[index] for index in sorted(choices)]
    return response


def _set_usage(response: ChatResponse, usage: schema.Usage) -> None:
    response.prompt_tokens = usage.prompt_tokens
    response.new_tokens = usage.completion_tokens
    response.total_tokens = usage.total_tokens
    if usage.prompt_tokens_details:
        response.cached_tokens = usage.prompt_tokens_details.cached_tokens


def _extend_choice(choice: Choice, part: schema.Choice) -> None:
    message = part.message or part.delta or schema.Message()
    # A stream may repeat the role, and a wrong one must stay visible.
    if message.role and choice.role in (None, "assistant"):
        choice.role = str(message.role)
    choice.content += message.content or part.text or ""
    choice.reasoning += message.reasoning or message.reasoning_content or ""
    if part.finish_reason:
        choice.finish = str(part.finish_reason)
    choice.token_ids += map(int, part.token_ids or ())
    if part.listed_tokens:
        choice.logprobs += map(_from_listed_token, part.listed_tokens)
    elif part.logprobs:
        choice.logprobs += _from_parallel_lists(part.logprobs)
    if part.prompt_logprobs:
        choice.prompt_logprobs += map(_prompt_scores, part.prompt_logprobs[1:])
    for call in message.tool_calls or ():
        _extend_tool_calls(choice.tool_calls, call, call.index if part.delta else None)


def _extend_tool_calls(calls: list[ToolCall], part: schema.ToolCall, index: int | None) -> None:
    """Join a part with the call of the same index. A part without an index is a call of its own."""
    call = next((call for call in calls if call.index == index), None)
    if call is None:
        call = ToolCall(len(calls) if index is None else index)
        calls.append(call)
    function = part.function or schema.Function()
    call.name += function.name or ""
    call.arguments += function.arguments or ""
    call.id = call.id or _as_text(part.id)
    call.type = call.type or _as_text(part.type)


def _from_listed_token(chosen: schema.ChosenToken) -> TokenLogprob:
    rivals = chosen.top_logprobs or []
    rivals_by_id = {rival.id: rival for rival in rivals if rival.id is not UNSET}
    all_by_id = dict(rivals_by_id)
    if chosen.id is not UNSET:
        all_by_id[chosen.id] = chosen
    return TokenLogprob(
        token=_id_or_text(chosen),
        logprob=_score(chosen.logprob),
        top=_best_first((_id_or_text(rival), _score(rival.logprob)) for rival in rivals),
        raw_bytes=bytes(chosen.bytes or ()),
        texts={token_id: str(token.token) for token_id, token in all_by_id.items() if token.token is not UNSET},
        spellings={token_id: bytes(token.bytes or ()) for token_id, token in all_by_id.items()},
        top_bytes={token_id: bytes(rival.bytes or ()) for token_id, rival in rivals_by_id.items()},
    )


def _from_parallel_lists(lists: schema.Logprobs) -> Iterator[TokenLogprob]:
    logprobs = lists.token_logprobs or []
    names = lists.tokens or []
    rivals_at = lists.top_logprobs or [None] * len(logprobs)
    if min(len(names), len(rivals_at)) < len(logprobs):
        raise ValueError("the lists of log-probabilities differ in length")
    for logprob, name, rivals in zip(logprobs, names, rivals_at, strict=False):
        top = [(_id_if_named(rival), _score(score)) for rival, score in (rivals or {}).items()]
        yield TokenLogprob(_id_if_named(name), _score(logprob), _best_first(top))


def _prompt_scores(position: dict[int, schema.PromptLogprob] | None) -> list[PromptScore]:
    if position is None:
        raise ValueError("a position of the prompt has no log-probabilities")
    scores = [(token, _score(listed.logprob), listed.rank or 0) for token, listed in position.items()]
    return sorted(scores, key=lambda score: -score[1])


def _id_or_text(token: schema.Token) -> int | str:
    if token.id is not UNSET:
        return token.id
    if not isinstance(token.token, str):
        raise ValueError("a token has neither an id nor a text")
    return _id_if_named(token.token)


def _id_if_named(text: str) -> int | str:
    """The id in a text such as ``token_id:123``, and any other text as it is."""
    return int(text.removeprefix(_ID_PREFIX)) if text.startswith(_ID_PREFIX) else text


def _score(logprob: schema.Logprob) -> float:
    return math.nan if logprob is None else logprob


def _best_first(scores: Iterable[tuple[T, float]]) -> list[tuple[T, float]]:
    return sorted(scores, key=lambda pair: -pair[1])


def _as_text(value: Any) -> str | None:
    return None if value is None else str(value or "")
