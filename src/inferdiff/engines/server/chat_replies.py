"""Read a reply of the chat or completions endpoint, whole or streamed. Scripts include this source."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from inferdiff.core.chat import Answered, Choice, Listed

_BY_ID = "token_id:"


def lines_of(text: str) -> list[str]:
    """The JSON of each server-sent event, of each line of a stream without events, or of a whole reply."""
    if re.match(r"\s*(data|event|error|):", text):
        return re.findall(r"(?m)^(?:data|error): ?(\{[^\r\n]*)", text)
    return re.split(r"(?<=\})\r?\n(?=\{)", text.strip())


def answered_in(text: str) -> Answered:
    return joined(map(json.loads, lines_of(text)))


def joined(parts: Iterable[Mapping[str, Any]]) -> Answered:
    found, choices = Answered(), dict[int, Choice]()
    for part in parts:
        for choice in part.get("choices") or ():
            _add(choices.setdefault(choice.get("index") or 0, Choice()), choice)
        found.prompt_ids = part.get("prompt_token_ids") or found.prompt_ids
        found.prompt_text = part.get("prompt_text") or found.prompt_text
        if usage := part.get("usage"):
            counts = (usage.get(f"{name}_tokens") for name in ("prompt", "completion", "total"))
            found.prompt_tokens, found.new_tokens, found.total_tokens = (
                None if each is None else int(each) for each in counts
            )
    found.choices = [choices[index] for index in sorted(choices)]
    return found


def _add(found: Choice, choice: Mapping[str, Any]) -> None:
    said = choice.get("message") or choice.get("delta") or {}
    found.content += said.get("content") or choice.get("text") or ""
    found.reasoning += said.get("reasoning") or said.get("reasoning_content") or ""
    found.finish = choice.get("finish_reason") or found.finish
    found.tokens += map(int, choice.get("token_ids") or ())
    found.listed += _listed(choice.get("logprobs") or {})
    for call in said.get("tool_calls") or ():
        at = call.get("index", len(found.calls)) if "delta" in choice else len(found.calls)
        if at >= len(found.calls):
            at = len(found.calls)
            found.calls.append(["", ""])
        for place, name in enumerate(("name", "arguments")):
            found.calls[at][place] += (call.get("function") or {}).get(name) or ""


def _listed(scores: Mapping[str, Any]) -> Iterator[Listed]:
    for entry in scores.get("content") or ():
        top = [(_name(each), _number(each["logprob"])) for each in entry.get("top_logprobs") or ()]
        yield Listed(_name(entry), _number(entry["logprob"]), _ranked(top), bytes(iter(entry.get("bytes") or ())))
    for at, logprob in enumerate(scores.get("token_logprobs") or ()):
        others = (scores.get("top_logprobs") or [None] * (at + 1))[at] or {}
        top = [(_name({"token": name}), _number(value)) for name, value in others.items()]
        yield Listed(_name({"token": scores["tokens"][at]}), _number(logprob), _ranked(top))


def _name(entry: Mapping[str, Any]) -> int | str:
    if "id" in entry or entry["token"].startswith(_BY_ID):
        return int(entry["id"] if "id" in entry else entry["token"].removeprefix(_BY_ID))
    return str(entry["token"])


def _number(value: float | None) -> float:
    return float("nan" if value is None else value)  # JSON has no NaN


def _ranked(top: list[tuple[int | str, float]]) -> list[tuple[int | str, float]]:
    return sorted(top, key=lambda pair: -pair[1])
