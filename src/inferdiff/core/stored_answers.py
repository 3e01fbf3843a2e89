"""A server's answer to a call as JSON data, and back. No number loses a digit."""

from __future__ import annotations

import math
from dataclasses import fields
from typing import Any, Literal

import msgspec
import numpy as np

from inferdiff.core import errors
from inferdiff.core.errors import Crash, Finding, NotRun
from inferdiff.core.serving import Exchange, PromptScores, Reply, ScheduleReplies, Shown
from inferdiff.core.tape import Answer
from inferdiff.core.trace import Forced, Greedy, Precision, Tokens

_PLAIN: dict[str, Any] = {"exchange": Exchange, "prompt_scores": PromptScores, "shown": Shown}
"""The results that msgspec converts as they are, by their names in a file."""
_SETTINGS = {"Greedy": Greedy, "Forced": Forced}
_REFUSALS = {kind.__name__: kind for kind in (errors.Refused, errors.NoOutput, errors.NotApplicable, NotRun)}


class _Array(msgspec.Struct):
    dtype: Literal["int32", "int64", "float32", "float64"]
    shape: tuple[int, ...]
    values: list[float]


class StoredReply(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """The fields that a server fills in a ``Reply``."""

    prompt: Tokens
    tokens: Tokens
    settings: tuple[Literal["Greedy", "Forced"], dict[str, Any]]
    precision: Precision
    top: tuple[_Array, _Array] | None = None
    logprobs: _Array | None = None
    path: str = ""
    text: str = ""
    asked_apart: tuple[int, ...] = ()
    body: dict[str, Any] = {}
    counted_prompt: int | None = None
    bounded: tuple[int, ...] = ()
    unread: tuple[int, ...] = ()


class _Schedule(msgspec.Struct):
    replies: list[StoredReply | None]
    overlapped: bool


class _Finding(msgspec.Struct, omit_defaults=True):
    verdict: Literal["diverged", "crashed"]
    kind: str
    reason: str
    rule: str | None = None
    hint: str | None = None
    tags: list[str] = []
    details: dict[str, Any] = {}


def to_json(answer: Answer) -> dict[str, Any]:
    """An object whose one key names the kind of answer. JSON has no NaN and no infinity, so those become strings."""
    kind, value = _of_an_error(answer.error) if answer.error else _of_a_result(answer.result)
    return {kind: _finite(msgspec.to_builtins(value, str_keys=True))}


def from_json(stored: dict[str, Any]) -> Answer:
    """Raises ``ValueError`` if ``stored`` is not what ``to_json`` gives."""
    [(kind, value)] = stored.items()
    if kind == "finding":
        return Answer(error=_finding_of(_converted(value, _Finding)))
    if kind in _REFUSALS:
        return Answer(error=_REFUSALS[kind](_converted(value, str)))
    if kind == "reply":
        return Answer(_reply_of(_converted(value, StoredReply)))
    if kind == "replies":
        return Answer([*map(_reply_of, _converted(value, list[StoredReply]))])
    if kind == "schedule":
        schedule = _converted(value, _Schedule)
        return Answer(ScheduleReplies([reply and _reply_of(reply) for reply in schedule.replies], schedule.overlapped))
    if kind in _PLAIN:
        return Answer(_converted(value, _PLAIN[kind]))
    if kind == "nothing":
        return Answer()
    raise ValueError(f"there is no kind of answer named {kind!r}")


def _of_a_result(result: Any) -> tuple[str, Any]:
    if result is None:
        return "nothing", None
    if isinstance(result, Reply):
        return "reply", _stored_reply(result)
    if isinstance(result, list):
        return "replies", [*map(_stored_reply, result)]
    if isinstance(result, ScheduleReplies):
        replies = [_stored_reply(reply) if reply else None for reply in result.replies]
        return "schedule", _Schedule(replies, result.overlapped)
    [kind] = [name for name, plain in _PLAIN.items() if isinstance(result, plain)]
    return kind, result


def _of_an_error(error: Finding | NotRun) -> tuple[str, Any]:
    if isinstance(error, NotRun):
        return next(name for name, kind in _REFUSALS.items() if isinstance(error, kind)), str(error)
    verdict: Any = error.verdict
    return "finding", _Finding(
        verdict, error.kind, error.reason, error.rule, error.hint, sorted(error.tags), error.details
    )


def _finding_of(stored: _Finding) -> Finding:
    finding = (Crash if stored.verdict == Crash.verdict else Finding)(stored.kind, stored.reason)
    finding.rule = stored.rule
    finding.hint = stored.hint
    finding.tags = set(stored.tags)
    finding.details = stored.details
    return finding


def _stored_reply(reply: Reply) -> StoredReply:
    values = {name: getattr(reply, name) for name in StoredReply.__struct_fields__}
    settings = {field.name: getattr(reply.settings, field.name) for field in fields(reply.settings)}
    values["settings"] = type(reply.settings).__name__, settings
    values["top"] = reply.top and tuple(map(_stored_array, reply.top))
    values["logprobs"] = None if reply.logprobs is None else _stored_array(reply.logprobs)
    return StoredReply(**values)


def _reply_of(stored: StoredReply) -> Reply:
    values = msgspec.structs.asdict(stored)
    kind, settings = stored.settings
    values["settings"] = _converted(settings, _SETTINGS[kind])
    values["top"] = stored.top and tuple(map(_array_of, stored.top))
    values["logprobs"] = stored.logprobs and _array_of(stored.logprobs)
    return Reply(**values)


def _stored_array(array: Any) -> _Array:
    return _Array(array.dtype.name, array.shape, array.ravel().tolist())


def _array_of(stored: _Array) -> Any:
    return np.array(stored.values, stored.dtype).reshape(stored.shape)


def _converted(value: Any, kind: Any) -> Any:
    """Without strictness, msgspec reads "nan" and "-inf" where it expects a number."""
    return msgspec.convert(value, kind, strict=False, str_keys=True)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
