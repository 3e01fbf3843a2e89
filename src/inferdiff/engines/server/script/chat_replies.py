"""Read a reply of the chat or completions endpoint, whole or streamed. Scripts include this source."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from inferdiff.core.responses import ChatResponse, Choice, TokenLogprob, ToolCall

_BY_ID = "token_id:"


def lines_of(text: str) -> list[str]:
    """The JSON of each server-sent event, of each line of a stream without events, or of a whole reply."""
    text = text.removeprefix("\ufeff")  # a stream of events may start with a byte order mark
    if re.match(r"\s*(data|event|error|id|retry|):", text):
        return re.findall(r"(?m)^(?:data|error): ?(\{[^\r\n]*)", text)
    return re.split(r"(?<=\})\r?\n(?=\{)", text.strip())


def answered_in(text: str) -> ChatResponse:
    return joined(map(json.loads, lines_of(text)))


def joined(parts: Iterable[Mapping[str, Any]]) -> ChatResponse:
    found, choices = ChatResponse(), dict[int, Choice]()
    for part in parts:
        for choice in part.get("choices") or ():
            index = int(choice.get("index") or 0)
            _add(choices.setdefault(index, Choice(index)), choice)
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
    if found.role in (None, "assistant"):  # a stream may repeat the role, and a wrong one must stay visible
        found.role = said.get("role") or found.role
    found.content += said.get("content") or choice.get("text") or ""
    found.reasoning += said.get("reasoning") or said.get("reasoning_content") or ""
    found.finish = choice.get("finish_reason") or found.finish
    found.token_ids += map(int, choice.get("token_ids") or ())
    found.logprobs += _listed(choice.get("logprobs") or {})
    for piece in said.get("tool_calls") or ():
        _add_to_calls(found.tool_calls, piece, piece.get("index") if "delta" in choice else None)


def _add_to_calls(calls: list[ToolCall], piece: Mapping[str, Any], index: int | None) -> None:
    """Join a piece with the call of the same index, as clients do. A piece without an index is a call of its own."""
    call = next((call for call in calls if call.index == index), None)
    if call is None:
        call = ToolCall(len(calls) if index is None else int(index))
        calls.append(call)
    function = piece.get("function") or {}
    call.name += function.get("name") or ""
    call.arguments += function.get("arguments") or ""
    call.id = call.id or piece.get("id")
    call.type = call.type or piece.get("type")


def _listed(scores: Mapping[str, Any]) -> Iterator[TokenLogprob]:
    for entry in scores.get("content") or ():
        rivals = entry.get("top_logprobs") or ()
        top = [(_name(rival), _number(rival["logprob"])) for rival in rivals]
        by_id = {int(token["id"]): token for token in (*rivals, entry) if "id" in token}
        texts = {at: str(token["token"]) for at, token in by_id.items() if "token" in token}
        spellings = {at: _bytes(token) for at, token in by_id.items()}
        yield TokenLogprob(_name(entry), _number(entry["logprob"]), _ranked(top), _bytes(entry), texts, spellings)
    for at, logprob in enumerate(scores.get("token_logprobs") or ()):
        others = (scores.get("top_logprobs") or [None] * (at + 1))[at] or {}
        top = [(_name({"token": name}), _number(value)) for name, value in others.items()]
        yield TokenLogprob(_name({"token": scores["tokens"][at]}), _number(logprob), _ranked(top))


def _name(entry: Mapping[str, Any]) -> int | str:
    if "id" in entry or entry["token"].startswith(_BY_ID):
        return int(entry["id"] if "id" in entry else entry["token"].removeprefix(_BY_ID))
    return str(entry["token"])


def _bytes(entry: Mapping[str, Any]) -> bytes:
    return bytes(iter(entry.get("bytes") or ()))


def _number(value: float | None) -> float:
    return float("nan" if value is None else value)  # JSON has no NaN


def _ranked(top: list[tuple[int | str, float]]) -> list[tuple[int | str, float]]:
    return sorted(top, key=lambda pair: -pair[1])
