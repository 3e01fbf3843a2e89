"""Read a completion, whole or streamed, in the shapes of llama-server, vLLM and SGLang."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from inferdiff.core.errors import NotRun
from inferdiff.engines.server.client import Answer, Client

PATH = "/v1/completions"
_BY_ID = "token_id:"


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


@dataclass
class Completion:
    sent: float
    received: float
    steps: list[Step] = field(default_factory=list)
    text: str = ""
    finish: str | None = None
    prompt_tokens: int | None = None
    new_tokens: int | None = None
    cached: int | None = None
    """Tokens of the prompt that came from the cache, if the server says."""
    busy: float | None = None
    """Seconds that the server says it worked on this request, without the time in its queue."""
    arrivals: list[float] = field(default_factory=list)
    """When each streamed piece with a token came."""
    of_llamacpp: bool = False
    release: str | None = None


def complete(client: Client, body: dict[str, Any]) -> Completion:
    return read(client, client.ask(PATH, body), streamed=bool(body.get("stream")))


def read(client: Client, answer: Answer, *, streamed: bool) -> Completion:
    if answer.status != 200:
        raise client.failure(answer.status, answer.json())
    if streamed and "event-stream" not in answer.headers.get("Content-Type", ""):
        raise NotRun("the server did not stream its reply")
    found = Completion(answer.sent, answer.pieces[-1][0] if answer.pieces else answer.sent)
    try:
        for time, part in _events(answer) if streamed else [(found.received, answer.json())]:
            if error := part.get("error") or (part.get("object") == "error" and part):
                code = error.get("code") if isinstance(error, dict) else None
                raise client.failure(code if isinstance(code, int) else 500, error)
            known = len(found.steps)
            _add(found, part)
            found.arrivals += [time] * (streamed and len(found.steps) > known)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise NotRun("the server's reply is not a completion in a shape that inferdiff knows") from None
    if found.finish not in ("stop", "length"):
        raise NotRun(f"the server's reply was cut off ({client.shown(found.finish or 'it names no reason')})")
    found.text = client.redacted(found.text)
    return found


def _events(answer: Answer) -> Iterator[tuple[float, Any]]:
    """Server-sent events. Each of these servers puts one on one line."""
    rest = b""
    for time, piece in answer.pieces:
        *lines, rest = (rest + piece).split(b"\n")
        for name, _, data in (line.decode(errors="replace").partition(":") for line in lines):
            if name == "error":  # llama-server's own kind
                yield time, {"error": json.loads(data)}
            elif name == "data" and data.strip() != "[DONE]":
                yield time, json.loads(data)


def _add(found: Completion, part: dict[str, Any]) -> None:
    for choice in part["choices"][:1]:
        scores = choice.get("logprobs") or {}
        found.text += choice.get("text") or ""
        found.finish = choice.get("finish_reason") or found.finish
        found.steps += map(_llamacpp_step, scores["content"]) if scores.get("content") else _listed_steps(choice)
        found.of_llamacpp |= bool(scores.get("content"))
    found.release = part.get("system_fingerprint") or found.release
    if usage := part.get("usage"):
        found.prompt_tokens, found.new_tokens = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
        if (cached := (usage.get("prompt_tokens_details") or {}).get("cached_tokens")) is not None:
            found.cached = int(cached)
        if timings := part.get("timings"):
            found.cached = found.prompt_tokens - int(timings["prompt_n"])
            found.busy = (float(timings["prompt_ms"]) + float(timings["predicted_ms"])) / 1000


def _llamacpp_step(entry: dict[str, Any]) -> Step:
    if "id" not in entry:
        raise _without_ids()
    token, top, shown = int(entry["id"]), entry["top_logprobs"], bytes(entry["bytes"])
    pieces = {int(each["id"]): bytes(each["bytes"]) for each in top}
    scores = [(int(each["id"]), _score(each["logprob"])) for each in top]
    return Step(token, _score(entry["logprob"]), scores, pieces, shown.removesuffix(pieces.get(token, shown)))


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
    return NotRun("the server names its tokens by their text alone, and the reference needs their ids")


def _score(value: float | None) -> float:
    return math.nan if value is None else float(value)  # JSON has no NaN
