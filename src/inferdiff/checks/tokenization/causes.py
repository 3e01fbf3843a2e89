"""From texts on which two tokenizers disagree to a few causes, each with its smallest example."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import regex

from inferdiff.checks.tokenization.drift import Drift
from inferdiff.checks.tokenization.samples import Sample
from inferdiff.core import tags
from inferdiff.core.budget import Budget
from inferdiff.core.errors import Crash, NotRun
from inferdiff.core.trace import Ints
from inferdiff.judge.strings import character_class, shrink
from inferdiff.models.standard import AUTO, FILE, Standard

_EXAMINED = 120
"""Mismatches that are shrunk and given a cause."""
_NORMALIZED = regex.compile(r"[\p{M}\p{Hangul}\v\f\x85]")

ADDED, CHANGED = "an added or special token is not read as one", "characters are lost or changed"
SPLIT, MERGED = "the text is split into words differently", "a word is cut into other pieces"
ADVICE = {
    ADDED: "An added token is missing from the vocabulary, or has the wrong type.",
    CHANGED: "The two normalise text differently, or the vocabularies differ.",
    SPLIT: "The pre-tokenizer differs.",
    MERGED: "Merges are missing or ignored, or the pre-tokenizer splits more.",
}


@dataclass(frozen=True)
class Side:
    name: str
    encode: Callable[[Sequence[str]], list[Ints]]


def find_causes(
    mismatches: Sequence[Sample], side: Side, standard: Standard, third: Side | None, budget: Budget
) -> list[dict[str, Any]]:
    """The commonest cause first."""

    def differing(texts: Sequence[str]) -> list[int]:
        try:
            pairs = zip(side.encode(texts), standard.encode(texts), strict=True)
        except Crash:  # a part of a text may crash where the whole did not; that is another finding
            return []
        return [index for index, (ours, theirs) in enumerate(pairs) if not np.array_equal(ours, theirs)]

    def first_with(kept: str, texts: Sequence[str]) -> int | None:
        return next((index for index in differing(texts) if kept in texts[index]), None) if budget.allows() else None

    units = []
    for sample in mismatches:  # line by line, so that a second cause in one text is seen too
        lines = sample.text.splitlines(keepends=True)
        wrong = [lines[index] for index in differing(lines)] if len(lines) > 1 else []
        units += [sample._replace(text=text) for text in wrong or [sample.text]]
    groups: dict[tuple[str, str], list[Sample]] = {}
    for unit in random.Random(0).sample(units, min(len(units), _EXAMINED)):
        if groups and not budget.allows():
            break
        # An added token must stay whole: its letters alone may mismatch too, for another cause.
        kept = _added_token(unit.text, side, standard) or ""
        text = shrink(unit.text, functools.partial(first_with, kept))
        mechanism = _mechanism(text, side, standard)
        groups.setdefault((mechanism, "" if mechanism == ADDED else character_class(text)), []).append(
            unit._replace(text=text)
        )
    causes, drift = [], Drift(standard, side.encode)
    for (mechanism, characters), found in sorted(groups.items(), key=lambda group: (-len(group[1]), group[0])):
        smallest = min(found, key=lambda each: (not each.text.isascii(), len(each.text), each.text))
        causes.append(
            {
                "cause": mechanism,
                "characters": characters,
                "count": len(found),
                "text": smallest.text,
                "where": smallest.where,
            }
            | _sides(smallest.text, side, standard, third)
        )
        texts = {each.text for each in found}
        with contextlib.suppress(Crash):
            if side.name != AUTO and mechanism in (SPLIT, MERGED) and all(map(drift.shown_by, texts)):
                causes[-1] |= {"sign": tags.DRIFTED, "drift": drift.shown_by(smallest.text), "odd": None}
            elif not budget.ran_out:  # a text that is not shrunk may have any number of causes
                causes[-1]["sign"] = _shared(_tag(text, mechanism, side, standard) for text in texts)
    return causes


def _shared(found: Iterable[str | None]) -> str | None:
    distinct = set(found)
    return distinct.pop() if len(distinct) == 1 else None


def _tag(text: str, mechanism: str, side: Side, standard: Standard) -> str | None:
    if mechanism == ADDED:
        return "added-token"
    if not standard.keeps_spaces:
        return "normalized-character" if _NORMALIZED.search(text) else None
    starts = [token.content for token in standard.added.values()]
    wider = regex.sub(r"(?<=^|\L<starts>) ", "  ", text, starts=starts) if standard.adds_a_space else text
    return "extra-space" if np.array_equal(side.encode([text])[0], standard.encode([wider])[0]) else None


def _added_token(text: str, side: Side, standard: Standard) -> str | None:
    """An added token in the text that only one side reads as such."""
    ours, theirs = (set(each.encode([text])[0].tolist()) for each in (side, standard))
    contents = (standard.added[token].content for token in sorted((ours ^ theirs) & standard.added.keys()))
    return next((content for content in contents if content in text), None)


def _mechanism(text: str, side: Side, standard: Standard) -> str:
    if _added_token(text, side, standard):
        return ADDED
    ours, theirs = (each.encode([text])[0].tolist() for each in (side, standard))
    if len({*standard.decode([ours, theirs])}) > 1:
        return CHANGED
    return SPLIT if standard.words(text) > 1 else MERGED


def _sides(text: str, side: Side, standard: Standard, third: Side | None) -> dict[str, Any]:
    ids = {standard.name: standard.encode([text])[0].tolist(), side.name: side.encode([text])[0].tolist()}
    if third:
        with contextlib.suppress(Crash, NotRun):
            ids[third.name] = third.encode([text])[0].tolist()
    alone = [name for name, tokens in ids.items() if [*ids.values()].count(tokens) == 1]
    return {
        "sides": [
            {"name": name, "ids": tokens, "pieces": [*map(standard.piece, tokens)]} for name, tokens in ids.items()
        ],
        "odd": alone[0] if len(alone) == 1 else None,
    }


def blame(cause: dict[str, Any]) -> str:
    """Which side is the odd one out, as a sentence."""
    names, odd = [side["name"] for side in cause["sides"]], cause["odd"]
    if evidence := cause.get("drift"):
        return (
            f"{names[1]} is not at fault. {FILE} has drifted from the tokenizer that the model was trained with: "
            f"{evidence}. Saving a fine-tune can do that. Copy the base model's {FILE} over it."
        )
    if odd is None:
        trained = f"The model's own file is {FILE}, so AutoTokenizer is at fault."
        return "All three tokenizers disagree." if len(names) > 2 else trained if names == [FILE, AUTO] else ""
    said = f"{odd} is the odd one out: {' and '.join(name for name in names if name != odd)} agree."
    if odd == FILE:
        return f"{said} A converter that asks AutoTokenizer copies its faults."
    if odd != AUTO and cause["cause"] != ADDED:
        return (
            f"{said} If the model is a fine-tune, both may have drifted from its base as it was saved: "
            "`inferdiff compare BASE FILE --suite tokenization` then passes."
        )
    return said
