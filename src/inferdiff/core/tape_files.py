"""The tapes of a run as JSON Lines: a header, and then one answer on each line.

A recording and the file of an unfinished run both have this form, each with a header of its own.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from inferdiff.core import stored_answers
from inferdiff.core.documents import parse
from inferdiff.core.errors import UsageError, first_line
from inferdiff.core.tape import Answer, Key, key_of

FORMAT = 2
"""Format 1 is that of recorded scores, which has the same suffix. A release that reads only those says so."""

Header = TypeVar("Header")
AnswersByCheck = dict[str, dict[Key, list[Answer]]]


class _Line(msgspec.Struct, omit_defaults=True):
    check: str
    call: dict[str, Any]
    answer: dict[str, Any]
    command: str = ""


def header_line(kind: str, header: msgspec.Struct) -> bytes:
    return _line({"inferdiff": kind, "format": FORMAT, **msgspec.to_builtins(header)})


def answer_line(check: str, key: Key, answer: Answer) -> bytes:
    command, call = key
    return _line(msgspec.to_builtins(_Line(check, json.loads(call), stored_answers.to_json(answer), command)))


def header_of(path: Path, line: bytes, kind: type[Header]) -> Header:
    """Raises ``UsageError`` if the file's first line is damaged, or of a later format."""
    try:
        stored = msgspec.convert(parse(line), dict[str, Any])
        version = msgspec.convert(stored.get("format"), int)
        if version > FORMAT:
            raise UsageError(f"{path} has format {version}; this inferdiff reads up to {FORMAT}. Upgrade it.")
        return msgspec.convert(stored, kind)
    except ValueError as error:
        raise UsageError(f"{path}, line 1 is damaged ({first_line(error)}).") from error


def answers_of(path: Path, lines: Iterable[bytes]) -> AnswersByCheck:
    """The answers on the lines after the header. Raises ``UsageError`` if one is damaged."""
    answers: AnswersByCheck = defaultdict(lambda: defaultdict(list))
    for number, text in enumerate(lines, start=2):
        try:
            line = msgspec.convert(parse(text), _Line)
            answers[line.check][key_of(line.command, line.call)].append(stored_answers.from_json(line.answer))
        except (ValueError, OverflowError) as error:
            raise UsageError(f"{path}, line {number} is damaged ({first_line(error)}).") from error
    return dict(answers)


def now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


def time_in_words(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def _line(value: Mapping[str, Any]) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode() + b"\n"
