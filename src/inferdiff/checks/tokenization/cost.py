"""What a tokenizer's mismatches cost: more tokens, prompts that no longer fit, and other predictions."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from inferdiff.checks.tokenization.samples import Sample
from inferdiff.core.interfaces import Reference
from inferdiff.core.trace import Forced, Tokens
from inferdiff.judge.exact import first_difference
from inferdiff.judge.floor import log_softmax

_KEPT, _LISTED = 60, 20
"""Mismatching texts that are kept for their causes, and overflowing prompts that are listed. So memory stays flat."""
_BEFORE, _AFTER = 40, 8
"""Tokens around a mismatch that the model is given."""


@dataclass
class Tally:
    context: int | None
    texts: int = 0
    differing: int = 0
    tokens: int = 0
    expected_tokens: int = 0
    overflow_count: int = 0
    overflows: list[dict[str, Any]] = field(default_factory=list)
    mismatches: list[Sample] = field(default_factory=list)
    """A fair sample of them."""
    _file: tuple[str | None, int, int, int] = (None, 0, 0, 0)
    _random: random.Random = field(default_factory=lambda: random.Random(0))

    def add(self, sample: Sample, tokens: int, expected: int, *, same: bool) -> None:
        self.texts += 1
        self.tokens += tokens
        self.expected_tokens += expected
        self.fit(sample.where, tokens, expected)
        if sample.whole != self._file[0]:
            self.end_file()
        self._file = sample.whole, self._file[1] + 1, self._file[2] + tokens, self._file[3] + expected
        if not same:
            self.differing += 1
            if len(self.mismatches) < _KEPT:
                self.mismatches.append(sample)
            elif (slot := self._random.randrange(self.differing)) < _KEPT:
                self.mismatches[slot] = sample

    def end_file(self) -> None:
        name, parts, tokens, expected = self._file
        if name and parts > 1:
            self.fit(name, tokens, expected)
        self._file = None, 0, 0, 0

    def fit(self, where: str, tokens: int, expected: int) -> None:
        if self.context and (tokens > self.context) != (expected > self.context):
            self.overflow_count += 1
            if len(self.overflows) < _LISTED:
                self.overflows.append({"where": where, "tokens": tokens, "expected_tokens": expected})

    @property
    def inflation(self) -> float:
        return self.tokens / max(self.expected_tokens, 1) - 1

    def details(self) -> dict[str, Any]:
        shown = ("texts", "differing", "tokens", "expected_tokens", "context", "overflow_count", "overflows")
        return {name: getattr(self, name) for name in shown} | {"inflation": round(self.inflation, 5)}


def predictions(reference: Reference, pairs: Sequence[tuple[Tokens, Tokens]], opening: Tokens) -> dict[str, Any] | None:
    """Give the same weights each side's ids for the same text, and compare what they predict after it.

    Each pair is cut a few tokens after the two sides first agree again, so that both end at the same character.
    """
    divergences, flips = [], 0
    for ours, theirs in pairs:
        logits = [
            reference.next_logits((*opening, *side), [()], Forced(1))[0] for side in _around_mismatch(ours, theirs)
        ]
        candidate, expected = (log_softmax(each)[0] for each in logits)
        divergences.append(float(np.nansum(np.exp(expected) * (expected - candidate))))
        flips += int(candidate.argmax() != expected.argmax())
    if not divergences or not np.isfinite(divergences).all():
        return None
    mean, largest = (float(f"{max(each(divergences), 0):.3g}") for each in (np.mean, np.max))
    return {"prompts": len(divergences), "mean_kl": mean, "largest_kl": largest, "flips": flips}


def _around_mismatch(ours: Tokens, theirs: Tokens) -> tuple[Tokens, Tokens]:
    first = first_difference(ours, theirs) or 0
    start = max(0, first - _BEFORE)
    shared_end = first_difference(ours[first:][::-1], theirs[first:][::-1]) or 0
    cut = max(0, shared_end - _AFTER)
    return ours[start : len(ours) - cut], theirs[start : len(theirs) - cut]
