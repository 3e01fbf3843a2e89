"""Read a completion, whole or streamed, in the shapes of llama-server, vLLM and SGLang."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from inferdiff.core.documents import parse
from inferdiff.core.errors import NotRun
from inferdiff.engines.server import failures
from inferdiff.engines.server.client import Answer, Client

PATH = "/v1/completions"
_BY_ID = "token_id:"
FINISHED = ("stop", "length")
_UNFINISHED = (None, "abort", "error")


@dataclass(frozen=True)
class Step:
    token: int
    logprob: float
    top: list[tuple[int, float]]
    """The best first. Empty if the server names the other tokens by their text alone."""
    pieces: dict[int, bytes] = field(default_factory=dict)
    """The bytes of the tokens in ``top``, where the server gives them."""
    before: bytes = b""
    """The bytes of tokens before this one that the reply does not list."""
    asked_apart: bool = False


class WithoutIds(NotRun):
    """The reply names its tokens by their text alone."""


@dataclass
class Completion:
    sent: float
    received: float
    steps: list[Step] = field(default_factory=list)
    of_the_prompt: list[list[tuple[int, float]]] = field(default_factory=list)
    """The likeliest tokens at each position of the prompt but the first, if they were asked for."""
    prompt_ranks: list[list[tuple[int, float, int]]] = field(default_factory=list)
    """The same with the prompt's own tokens, each with the rank that the server gives it."""
    text: str = ""
    """It may echo the API key."""
    owes_text: bool = False
    """Whether the reply itself shows that its text cannot be empty."""
    finish: str | None = None
    prompt_tokens: int | None = None
    new_tokens: int | None = None
    total_tokens: int | None = None
    cached_tokens: int | None = None
    """Tokens of the prompt that came from the cache, if the server says."""
    busy: float | None = None
    """Seconds that the server says it worked on this request, without the time in its queue."""
    arrivals: list[float] = field(default_factory=list)
    """When each streamed piece with a token came."""
    of_llamacpp: bool = False
    release: str | None = None
    drafted: bool = False
    """Whether the server says that a draft model proposed tokens."""
    choices: list[Any] = field(default_factory=list)
    """As the server sent them, one for each piece of a stream."""
    billed_as_cached: int | None = None
    """``cached_tokens`` as the usage has it."""


def complete(client: Client, body: dict[str, Any]) -> Completion:
    return read(
        client,
        client.ask(PATH, body, len(body["prompt"]) + body.get("max_tokens", 0)),
        streamed=bool(body.get("stream")),
    )


def read(client: Client, answer: Answer, *, streamed: bool) -> Completion:
    if not 200 <= answer.status < 300:
        raise client.failure(answer.status, answer.words)
    in_events = streamed and "event-stream" in answer.headers.get("Content-Type", "")
    found = Completion(answer.sent, answer.pieces[-1][0] if answer.pieces else answer.sent)
    try:
        for time, part in _events(answer) if in_events else [(found.received, _whole(answer))]:
            if error := part.get("error") or (part.get("object") == "error" and part):
                raise client.failure_in_a_body(error)
            known = len(found.steps)
            _add(found, part, whole=not in_events)
            found.arrivals += [time] * (in_events and len(found.steps) > known)
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
        raise failures.unreadable() from None
    if not found.choices:
        raise failures.empty("completion")
    if found.finish in _UNFINISHED:
        raise failures.cut(found.finish or "it names no reason")
    if found.finish == "content_filter":
        raise client.refusal("the server's reply was cut off (content_filter)")
    if not found.text and (found.owes_text or not (found.steps or found.new_tokens)):
        raise failures.empty("text")
    if streamed and not in_events:
        raise NotRun("the server did not stream its reply")
    return found


def _whole(answer: Answer) -> Any:
    text = answer.body.decode(errors="replace").strip()
    if text.startswith("{") and not text.endswith("}"):
        raise failures.cut("its JSON does not end")
    return parse(text or "null") or {}


def _events(answer: Answer) -> Iterator[tuple[float, Any]]:
    """Server-sent events. Each of these servers puts one on one line."""
    rest = b""
    for time, piece in answer.pieces:
        *lines, rest = (rest + piece).split(b"\n")
        for name, _, data in (line.decode("utf-8-sig", errors="replace").partition(":") for line in lines):
            if name == "error":  # llama-server's own kind
                yield time, {"error": parse(data)}
            elif name == "data" and data.strip() != "[DONE]":
                yield time, parse(data.strip() or "null") or {}


def _add(found: Completion, part: dict[str, Any], *, whole: bool) -> None:
    found.choices += filter(None, part.get("choices") or ())
    choice = (part.get("choices") or [None])[0]
    if choice:
        scores = choice.get("logprobs") or {}
        found.text += choice.get("text") or ""
        found.finish = str(choice["finish_reason"]) if choice.get("finish_reason") else found.finish
        found.steps += map(_llamacpp_step, scores["content"]) if scores.get("content") else _listed_steps(choice)
        found.of_the_prompt += map(_ranked, (choice.get("prompt_logprobs") or ())[1:])
        found.prompt_ranks += map(_with_ranks, (choice.get("prompt_logprobs") or ())[1:])
        found.of_llamacpp |= bool(scores.get("content"))
        found.owes_text |= whole and choice.get("text", "") is None
        found.owes_text |= any(re.search(b"[!-~]", _bytes(each)) for each in scores.get("content") or ())
    found.release = part.get("system_fingerprint") or found.release
    if usage := part.get("usage"):
        found.prompt_tokens, found.new_tokens = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
        if usage.get("total_tokens") is not None:
            found.total_tokens = int(usage["total_tokens"])
        if (cached := (usage.get("prompt_tokens_details") or {}).get("cached_tokens")) is not None:
            found.cached_tokens = found.billed_as_cached = int(cached)
        if timings := part.get("timings"):
            found.cached_tokens = found.prompt_tokens - int(timings["prompt_n"])
            found.busy = (float(timings["prompt_ms"]) + float(timings["predicted_ms"])) / 1000
    found.drafted |= bool((part.get("timings") or {}).get("draft_n"))


def _ranked(listed: dict[str, Any]) -> list[tuple[int, float]]:
    return sorted(((int(token), _score(each["logprob"])) for token, each in listed.items()), key=lambda pair: -pair[1])


def _with_ranks(listed: dict[str, Any]) -> list[tuple[int, float, int]]:
    return [(token, score, int(listed[str(token)].get("rank") or 0)) for token, score in _ranked(listed)]


def _llamacpp_step(entry: dict[str, Any]) -> Step:
    if "id" not in entry:
        raise _without_ids()
    token, top, shown = int(entry["id"]), entry["top_logprobs"], _bytes(entry)
    pieces = {int(each["id"]): _bytes(each) for each in top}
    scores = [(int(each["id"]), _score(each["logprob"])) for each in top]
    return Step(token, _score(entry["logprob"]), scores, pieces, shown.removesuffix(pieces.get(token, shown)))


def _bytes(entry: dict[str, Any]) -> bytes:
    return bytes(iter(entry["bytes"]))  # of a number, bytes() would make so many


def _listed_steps(choice: dict[str, Any]) -> Iterator[Step]:
    """OpenAI's lists. vLLM can put ids in place of all texts; SGLang gives those of the chosen tokens."""
    scores = choice.get("logprobs") or {}
    for at, logprob in enumerate(scores.get("token_logprobs") or ()):
        if (name := scores["tokens"][at]).startswith(_BY_ID):
            listed = (scores.get("top_logprobs") or [None] * (at + 1))[at] or {}
            top = [(int(each.removeprefix(_BY_ID)), _score(value)) for each, value in listed.items()]
            yield Step(int(name.removeprefix(_BY_ID)), _score(logprob), sorted(top, key=lambda pair: -pair[1]))
        elif choice.get("token_ids"):
            yield Step(int(choice["token_ids"][at]), _score(logprob), [])
        else:
            raise _without_ids()


def _without_ids() -> NotRun:
    return WithoutIds("the server names its tokens by their text alone, and the reference needs their ids")


def _score(value: float | None) -> float:
    return math.nan if value is None else float(value)  # JSON has no NaN
