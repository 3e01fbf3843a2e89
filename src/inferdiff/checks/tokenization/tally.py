"""Count a tokenizer's mismatches and what they cost: more tokens, and prompts that no longer fit."""

from __future__ import annotations

import random
from dataclasses import dataclass, field
from typing import Any

from inferdiff.checks.tokenization.samples import Sample

_KEPT_MISMATCHES = 60
"""The texts that are kept for finding causes. With a limit, memory stays flat on any corpus."""
_LISTED_OVERFLOWS = 20


@dataclass
class _File:
    """The counts of a file whose passages are being added."""

    name: str | None = None
    passages: int = 0
    tokens: int = 0
    expected_tokens: int = 0


@dataclass
class Tally:
    context: int | None
    texts: int = 0
    differing: int = 0
    tokens: int = 0
    expected_tokens: int = 0
    overflow_count: int = 0
    """How many texts fit the context with one tokenizer and not with the other."""
    overflows: list[dict[str, Any]] = field(default_factory=list)
    mismatches: list[Sample] = field(default_factory=list)
    """A fair sample of the texts that differ."""
    _file: _File = field(default_factory=_File)
    _random: random.Random = field(default_factory=lambda: random.Random(0))

    def add(self, sample: Sample, tokens: int, expected: int, *, same: bool) -> None:
        self.texts += 1
        self.tokens += tokens
        self.expected_tokens += expected
        self.check_the_fit(sample.where, tokens, expected)
        if sample.whole != self._file.name:
            self.end_file()
            self._file.name = sample.whole
        self._file.passages += 1
        self._file.tokens += tokens
        self._file.expected_tokens += expected
        if not same:
            self._add_mismatch(sample)

    def end_file(self) -> None:
        """Check whether the file of the last passages fits as a whole."""
        file = self._file
        if file.name and file.passages > 1:
            self.check_the_fit(file.name, file.tokens, file.expected_tokens)
        self._file = _File()

    def check_the_fit(self, where: str, tokens: int, expected: int) -> None:
        """Count a text that fits the context with only one of these two lengths."""
        if self.context and (tokens > self.context) != (expected > self.context):
            self.overflow_count += 1
            if len(self.overflows) < _LISTED_OVERFLOWS:
                self.overflows.append({"where": where, "tokens": tokens, "expected_tokens": expected})

    @property
    def inflation(self) -> float:
        """The share by which there are more tokens than expected."""
        return self.tokens / max(self.expected_tokens, 1) - 1

    def details(self) -> dict[str, Any]:
        shown = ("texts", "differing", "tokens", "expected_tokens", "context", "overflow_count", "overflows")
        return {name: getattr(self, name) for name in shown} | {"inflation": round(self.inflation, 5)}

    def _add_mismatch(self, sample: Sample) -> None:
        """Reservoir sampling, which gives each mismatch the same chance to be kept."""
        self.differing += 1
        if len(self.mismatches) < _KEPT_MISMATCHES:
            self.mismatches.append(sample)
            return
        slot = self._random.randrange(self.differing)
        if slot < _KEPT_MISMATCHES:
            self.mismatches[slot] = sample
