"""From texts on which two tokenizers disagree to a few causes, each with its smallest example."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import regex

from inferdiff.checks.tokenization.drift import Drift
from inferdiff.checks.tokenization.samples import Sample
from inferdiff.checks.tokenization.tokenizers import Encoder
from inferdiff.core import minimise, tags
from inferdiff.core.budget import Budget
from inferdiff.core.errors import Crash, NotRun
from inferdiff.judge.strings import character_class
from inferdiff.models.standard import AUTO, FILE, Standard

_EXAMINED = 120
"""Mismatches that are shrunk and given a cause."""
_NORMALIZED = regex.compile(r"[\p{M}\p{Hangul}\v\f\x85]")

ADDED = "an added or special token is not read as one"
CHANGED = "characters are lost or changed"
SPLIT = "the text is split into words differently"
MERGED = "a word is cut into other pieces"
ADVICE = {
    ADDED: "An added token is missing from the vocabulary, or has the wrong type.",
    CHANGED: "The two normalise text differently, or the vocabularies differ.",
    SPLIT: "The pre-tokenizer differs.",
    MERGED: "Merges are missing or ignored, or the pre-tokenizer splits more.",
}


def find_causes(
    mismatches: Sequence[Sample], tested: Encoder, standard: Standard, second_opinion: Encoder | None, budget: Budget
) -> list[dict[str, Any]]:
    """The causes of these mismatches as a result stores them, the commonest first."""
    groups = _shrunk_and_grouped(_differing_lines(mismatches, tested, standard), tested, standard, budget)
    drift = Drift(standard, tested.encode)
    causes = []
    for (mechanism, characters), examples in sorted(groups.items(), key=lambda group: (-len(group[1]), group[0])):
        smallest = min(examples, key=lambda sample: (not sample.text.isascii(), len(sample.text), sample.text))
        cause = {
            "cause": mechanism,
            "characters": characters,
            "count": len(examples),
            "text": smallest.text,
            "where": smallest.where,
            **_readings(smallest.text, tested, standard, second_opinion),
        }
        texts = {sample.text for sample in examples}
        with contextlib.suppress(Crash):
            if tested.name != AUTO and mechanism in (SPLIT, MERGED) and all(map(drift.shown_by, texts)):
                cause |= {"sign": tags.DRIFTED, "drift": drift.shown_by(smallest.text), "odd": None}
            elif not budget.ran_out:  # a text that is not shrunk may have any number of causes
                distinct_tags = {_tag(text, mechanism, tested, standard) for text in texts}
                cause["sign"] = distinct_tags.pop() if len(distinct_tags) == 1 else None
        causes.append(cause)
    return causes


def blame(cause: dict[str, Any]) -> str:
    """Which tokenizer is the odd one out, as a sentence."""
    names = [side["name"] for side in cause["sides"]]
    odd = cause["odd"]
    if evidence := cause.get("drift"):
        return (
            f"{names[1]} is not at fault. {FILE} has drifted from the tokenizer that the model was trained with: "
            f"{evidence}. Saving a fine-tune can do that. Copy the base model's {FILE} over it."
        )
    if odd is None:
        if len(names) > 2:
            return "All three tokenizers disagree."
        return f"The model's own file is {FILE}, so AutoTokenizer is at fault." if names == [FILE, AUTO] else ""
    vote = f"{odd} is the odd one out: {' and '.join(name for name in names if name != odd)} agree."
    if odd == FILE:
        return f"{vote} A converter that asks AutoTokenizer copies its faults."
    if odd != AUTO and cause["cause"] != ADDED:
        return (
            f"{vote} If the model is a fine-tune, both may have drifted from its base as it was saved: "
            "`inferdiff compare BASE FILE --suite tokenization` then passes."
        )
    return vote


def _differing(texts: Sequence[str], tested: Encoder, standard: Standard) -> list[int]:
    """The indices of the texts that get other ids."""
    try:
        pairs = zip(tested.encode(texts), standard.encode(texts), strict=True)
    except Crash:  # a part of a text may crash where the whole did not; that is another finding
        return []
    return [index for index, (actual, expected) in enumerate(pairs) if not np.array_equal(actual, expected)]


def _differing_lines(mismatches: Sequence[Sample], tested: Encoder, standard: Standard) -> list[Sample]:
    """Each line that differs on its own, so that a second cause in one text is seen too. Without any, the text."""
    samples = []
    for sample in mismatches:
        lines = sample.text.splitlines(keepends=True)
        wrong = [lines[index] for index in _differing(lines, tested, standard)] if len(lines) > 1 else []
        samples += [sample._replace(text=text) for text in wrong or [sample.text]]
    return samples


def _shrunk_and_grouped(
    samples: list[Sample], tested: Encoder, standard: Standard, budget: Budget
) -> dict[tuple[str, str], list[Sample]]:
    """Some of the samples, shrunk, by their mechanism and their class of characters."""
    groups: dict[tuple[str, str], list[Sample]] = {}
    for sample in random.Random(0).sample(samples, min(len(samples), _EXAMINED)):
        if groups and not budget.allows():
            break
        text = _shrunk(sample.text, tested, standard, budget)
        mechanism = _mechanism(text, tested, standard)
        characters = "" if mechanism == ADDED else character_class(text)
        groups.setdefault((mechanism, characters), []).append(sample._replace(text=text))
    return groups


def _shrunk(text: str, tested: Encoder, standard: Standard, budget: Budget) -> str:
    # An added token must stay whole: its letters alone may mismatch too, for another cause.
    kept = _misread_added_token(text, tested, standard) or ""

    def first_failing(shorter: Sequence[str]) -> int | None:
        if not budget.allows():
            return None
        return next((index for index in _differing(shorter, tested, standard) if kept in shorter[index]), None)

    return minimise.thinned_in_batches(text, first_failing)


def _tag(text: str, mechanism: str, tested: Encoder, standard: Standard) -> str | None:
    """The tag by which a known issue can recognise this mismatch, if it has one."""
    if mechanism == ADDED:
        return "added-token"
    if not standard.keeps_spaces:
        return "normalized-character" if _NORMALIZED.search(text) else None
    starts = [token.content for token in standard.added.values()]
    wider = regex.sub(r"(?<=^|\L<starts>) ", "  ", text, starts=starts) if standard.adds_a_space else text
    return "extra-space" if _ids(tested, text) == _ids(standard, wider) else None


def _ids(tokenizer: Encoder | Standard, text: str) -> list[int]:
    ids: list[int] = tokenizer.encode([text])[0].tolist()
    return ids


def _misread_added_token(text: str, tested: Encoder, standard: Standard) -> str | None:
    """An added token in the text that only one of the two reads as such."""
    on_one_side = set(_ids(tested, text)) ^ set(_ids(standard, text))
    contents = (standard.added[token].content for token in sorted(on_one_side & standard.added.keys()))
    return next((content for content in contents if content in text), None)


def _mechanism(text: str, tested: Encoder, standard: Standard) -> str:
    if _misread_added_token(text, tested, standard):
        return ADDED
    actual, expected = standard.decode([_ids(tested, text), _ids(standard, text)])
    if actual != expected:
        return CHANGED
    return SPLIT if standard.words(text) > 1 else MERGED


def _readings(text: str, tested: Encoder, standard: Standard, second_opinion: Encoder | None) -> dict[str, Any]:
    """How each tokenizer reads the text, and which one stands alone against the other two."""
    ids = {standard.name: _ids(standard, text), tested.name: _ids(tested, text)}
    if second_opinion:
        with contextlib.suppress(Crash, NotRun):
            ids[second_opinion.name] = _ids(second_opinion, text)
    alone = [name for name, tokens in ids.items() if list(ids.values()).count(tokens) == 1]
    return {
        "sides": [
            {"name": name, "ids": tokens, "pieces": [*map(standard.piece, tokens)]} for name, tokens in ids.items()
        ],
        "odd": alone[0] if len(alone) == 1 else None,
    }
