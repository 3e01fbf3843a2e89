"""What a lossy model costs against its original, reduced to a few numbers for each token."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from inferdiff.core.trace import Floats, Ints

_ROWS_AT_ONCE = 32
"""A candidate's logits are compared for so many tokens at a time, since a row is as long as the vocabulary."""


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
        self.scored = _scored(self._logprobs, self._targets)

    def compare(self, logits: Floats) -> Scored:
        surprise = []
        best = []
        kl = []
        for start in range(0, len(logits), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            logprobs, _ = _normalised(logits[rows])
            scored = _scored(logprobs, self._targets[rows])
            surprise.append(scored.surprise)
            best.append(scored.best)
            gaps = np.subtract(self._logprobs[rows], logprobs, out=logprobs)
            kl.append(np.maximum(np.einsum("ij,ij->i", self._probabilities[rows], gaps), 0))
        return Scored(np.concatenate(surprise), np.concatenate(best), np.concatenate(kl))


def _scored(logprobs: Floats, targets: Ints) -> Scored:
    return Scored(-logprobs[np.arange(len(targets)), targets], best=logprobs.argmax(axis=-1).astype(np.int32))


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
