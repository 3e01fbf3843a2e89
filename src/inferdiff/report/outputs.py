"""Generated text for the page: two outputs side by side, with the first divergence and the loops marked."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from markupsafe import Markup

from inferdiff.core.results import Result
from inferdiff.core.words import printable
from inferdiff.judge.repetition import measure_repetition

Mark = TypeVar("Mark")

_SIGNS = str.maketrans({" ": "\u00b7", "\n": "\\n", "\t": "\\t", "\r": "\\r"})
_RUNS = {"character run": r"(\S)\1{5,}", "whitespace run": r"\s{16,}"}


@dataclass(frozen=True)
class Piece:
    """A token or a run of characters, with the marks that the page gives it."""

    text: str
    first_wrong: bool = False
    after: bool = False
    """It follows the first divergence."""
    loop: bool = False
    top: str | None = None
    """For a token, its likeliest rivals as JSON."""

    @property
    def classes(self) -> str:
        return " ".join(name.replace("_", "-") for name in ("first_wrong", "after", "loop") if getattr(self, name))


@dataclass(frozen=True)
class Sides:
    pieces: dict[str, list[Piece]]
    """Each side's pieces, by its label."""
    by_token: bool

    @property
    def same_text(self) -> bool:
        texts = ["".join(piece.text for piece in side) for side in self.pieces.values()]
        return len(texts) == 2 and texts[0] == texts[1]

    def has(self, mark: str) -> bool:
        return any(getattr(piece, mark) for side in self.pieces.values() for piece in side)


def sides(result: Result) -> Sides:
    """A finding's output and the expected one: by token where the diagnosis has tokens, and otherwise by character."""
    labels = {"output": "Output", "expected": "Expected"}
    tokens = {label: result.diagnosis[name] for name, label in labels.items() if result.diagnosis.get(name)}
    if tokens:
        position = result.diagnosis.get("position")
        if position is None:
            position = _first_difference([[token["text"] for token in side] for side in tokens.values()])
        return Sides({label: _tokens(side, position) for label, side in tokens.items()}, by_token=True)
    texts = {label: result.details[name] for name, label in labels.items() if result.details.get(name) is not None}
    position = _first_difference([*texts.values()])
    return Sides({label: _characters(text, position) for label, text in texts.items()}, by_token=False)


def with_loops(text: str, signs: Mapping[str, Any]) -> Markup:
    """A generated text as HTML, with its loops marked. ``signs`` is its stored ``Repetition``."""
    marked = []
    for in_loop, run in _runs(text, _looping(text, signs)):
        marked.append(Markup('<span class="loop">{}</span>' if in_loop else "{}").format(run))
    return Markup('<samp dir="auto">{}</samp>').format(Markup().join(marked))


def visible(text: str) -> str:
    """Whitespace and other invisible characters as signs, since a token often holds nothing else."""
    return printable(text.translate(_SIGNS))


def _first_difference(both: Sequence[Any]) -> int | None:
    if len(both) < 2 or both[0] == both[1]:
        return None
    return len(os.path.commonprefix(both))  # noqa: RUF071 (these are texts, not paths)


def _tokens(tokens: Sequence[Mapping[str, Any]], position: int | None) -> list[Piece]:
    looping = _looping("".join(token["text"] for token in tokens))
    starts = itertools.accumulate((len(token["text"]) for token in tokens), initial=0)
    return [
        Piece(
            token["text"],
            first_wrong=index == position,
            after=position is not None and index > position,
            loop=any(looping[start : start + len(token["text"])]),
            top=json.dumps([[visible(text), _score(score)] for text, score in token.get("top") or ()]),
        )
        for index, (token, start) in enumerate(zip(tokens, starts, strict=False))
    ]


def _score(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}"


def _characters(text: str, position: int | None) -> list[Piece]:
    marks = []
    for index, in_loop in enumerate(_looping(text)):
        marks.append((index == position, position is not None and index > position, in_loop))
    return [Piece(run, first_wrong, after, loop) for (first_wrong, after, loop), run in _runs(text, marks)]


def _runs(text: str, marks: Sequence[Mark]) -> Iterator[tuple[Mark, str]]:
    """Each run of characters with the same mark. ``marks`` has one for each character."""
    for mark, pairs in itertools.groupby(zip(text, marks, strict=True), key=lambda pair: pair[1]):
        yield mark, "".join(character for character, _ in pairs)


def _looping(text: str, signs: Mapping[str, Any] | None = None) -> list[bool]:
    """For each character, whether it is in a loop or a run that the judge flags."""
    signs = signs or vars(measure_repetition(text))
    patterns = [pattern for flag, pattern in _RUNS.items() if flag in signs["flags"]]
    if "loop" in signs["flags"]:
        patterns.append(f"(?:{re.escape(signs['loop_unit'])}){{3,}}")
    looping = [False] * len(text)
    for pattern in patterns:
        for match in re.finditer(pattern, text):
            looping[match.start() : match.end()] = [True] * len(match[0])
    return looping
