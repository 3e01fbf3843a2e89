"""What a lossy model costs against its original, reduced to a few numbers for each token."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from inferdiff.core.trace import Floats, Ints


@dataclass(frozen=True, eq=False)
class Scored:
    """One model on the tokens of one window."""

    surprise: Floats
    """The negative log-probability of each actual token."""
    best: Ints
    """The token that greedy decoding would pick instead."""
    kl: Floats | None = None
    """The KL divergence from the original at each token."""


class Baseline:
    """The original's distributions, which every candidate is compared with before they are dropped."""

    def __init__(self, logits: Floats, targets: Sequence[int]) -> None:
        self._targets = np.array(targets)
        self._logprobs, self._probabilities = _normalised(logits)
        self.scored = self._scored(self._logprobs)

    def compare(self, logits: Floats) -> Scored:
        logprobs, _ = _normalised(logits)
        scored = self._scored(logprobs)
        gaps = np.subtract(self._logprobs, logprobs, out=logprobs)
        kl = np.maximum(np.einsum("ij,ij->i", self._probabilities, gaps), 0)
        return Scored(scored.surprise, scored.best, kl)

    def _scored(self, logprobs: Floats) -> Scored:
        surprise = -logprobs[np.arange(len(self._targets)), self._targets]
        return Scored(surprise, best=logprobs.argmax(axis=-1).astype(np.int32))


def _normalised(logits: Floats) -> tuple[Floats, Floats]:
    """The log-probabilities and the probabilities, in float32."""
    with np.errstate(invalid="ignore", over="ignore"):
        logprobs = np.subtract(logits, logits.max(axis=-1, keepdims=True), dtype=np.float32)
        np.maximum(logprobs, -80, out=logprobs)  # masked tokens, and no slow subnormals
        probabilities = np.exp(logprobs)
        totals = probabilities.sum(axis=-1, keepdims=True)
        logprobs -= np.log(totals)
        probabilities /= totals
    return logprobs, probabilities


def lines_of(pieces: Sequence[str]) -> list[tuple[int, int]]:
    """The lines that start and end within these tokens, and hold code: each one's first token, and its last.

    A line starts after its indentation, where an editor asks for a completion. Its last token holds the line break.
    """
    lines = []
    start = None
    for index, piece in enumerate(pieces):
        if start == index and piece.isspace():
            start += 1
        elif "\n" in piece:
            if start is not None and not "".join(pieces[start:index]).lstrip().startswith(("#", "//")):
                lines.append((start, index))
            after_break = piece.rpartition("\n")[2]
            start = None if after_break.strip() else index + 1
    return lines


def completes(best: Sequence[int], actual: Sequence[int], last_pieces: tuple[str, str]) -> bool:
    """Whether greedy decoding writes the line. What follows the line break in its last token does not count."""
    if list(best[:-1]) != list(actual[:-1]):
        return False
    best_text, best_break, _ = last_pieces[0].partition("\n")
    actual_text, actual_break, _ = last_pieces[1].partition("\n")
    return best_text.rstrip() == actual_text.rstrip() and best_break == actual_break
