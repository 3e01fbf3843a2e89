"""Two searches that are slow and plainly right, to compare an engine's beam search with."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from inferdiff.core.trace import Beam, Floats, Tokens

Step = Callable[[Sequence[Tokens]], Floats]
"""The log-probabilities of the next token after each of several outputs of one length."""
Divisor = Callable[[int], float]
"""What a beam's summed log-probability is divided by, for its length."""


@dataclass
class Found:
    """The beams that a search found, and how close it came to finding others."""

    beams: list[tuple[Tokens, float]] = field(default_factory=list)
    """Tokens and normalised score, best first."""
    closest: float = math.inf
    """The smallest gap in summed log-probability that decided anything. Below the floor, rounding decides."""

    def decided_by(self, gap: float) -> None:
        self.closest = min(self.closest, abs(gap))


def slow_search(step: Step, settings: Beam, divisor: Divisor) -> Found:
    """Beam search, one rule at a time.

    A continuation that ends is kept only if it ranks among the best ``width`` of its step. The best ``width`` that do
    not end go on. The search stops when ``width`` beams have ended and, unless ``early_stopping`` is true, the best
    running beam scores no higher than the worst of them: at its present length or, for ``"never"``, at its best one.
    For ``"top"`` it stops when ``width`` beams have ended, and one of them was the best continuation of its step.
    """
    width = settings.width
    outcome = Found()
    scale = min(divisor(1), divisor(settings.new_tokens))
    running: list[tuple[Tokens, float]] = [((), 0.0)]
    top_ended = False
    for length in range(1, settings.new_tokens + 1):
        ranked = _continuations(step, running, settings, (1 + len(settings.end_tokens)) * width + 1)
        ends = [length == settings.new_tokens or tokens[-1] in settings.end_tokens for tokens, _ in ranked]
        if len(ranked) > width:
            for rank, (_, total) in enumerate(ranked):
                if ends[rank]:
                    rival = width if rank < width else width - 1  # the nearest on the other side of the cut
                    outcome.decided_by(total - ranked[rival][1])
        if settings.early_stopping == "top" and len(ranked) > 1 and ends[0] != ends[1]:
            outcome.decided_by(ranked[0][1] - ranked[1][1])
        top_ended |= ends[0]
        going_on = [beam for beam, ended in zip(ranked, ends, strict=True) if not ended]
        finished = [
            (tokens, total / divisor(length)) for rank, (tokens, total) in enumerate(ranked[:width]) if ends[rank]
        ]
        running = _best(going_on, width, outcome, 1.0)
        outcome.beams = _best(outcome.beams + finished, width, outcome, scale)
        if not running:
            break
        if len(outcome.beams) == width:
            if settings.early_stopping is True or (settings.early_stopping == "top" and top_ended):
                break
            if settings.early_stopping == "top":
                continue
            hopeful = settings.early_stopping == "never" and settings.length_penalty > 0
            best_possible = running[0][1] / divisor(settings.new_tokens if hopeful else length)
            lead = best_possible - outcome.beams[-1][1]
            outcome.decided_by(lead * scale)
            if lead <= 0:
                break
    return outcome


def exhaustive_search(step: Step, settings: Beam, divisor: Divisor) -> Found:
    """Every sequence of the allowed tokens. Nothing is pruned, so rounding decides nothing."""
    outcome = Found()
    running: list[tuple[Tokens, float]] = [((), 0.0)]
    for length in range(1, settings.new_tokens + 1):
        ranked = _continuations(step, running, settings, len(running) * len(settings.allowed))
        running = []
        for tokens, total in ranked:
            if length == settings.new_tokens or tokens[-1] in settings.end_tokens:
                outcome.beams.append((tokens, total / divisor(length)))
            else:
                running.append((tokens, total))
    outcome.beams.sort(key=lambda beam: -beam[1])
    return outcome


def count_sequences(allowed: int, ends: int, length: int) -> int:
    """How many sequences ``exhaustive_search`` finds: the width at which beam search must find them all."""
    others = allowed - ends
    return int(sum(others**before * ends for before in range(length - 1)) + others ** (length - 1) * allowed)


def _continuations(
    step: Step, running: list[tuple[Tokens, float]], settings: Beam, count: int
) -> list[tuple[Tokens, float]]:
    """The best ``count`` ways to add a token to a running beam, best first, with their summed log-probabilities."""
    totals = step([tokens for tokens, _ in running]) + np.array([total for _, total in running])[:, None]
    vocabulary = np.array(settings.allowed) if settings.allowed else np.arange(totals.shape[1])
    totals = totals[:, vocabulary] if settings.allowed else totals
    costs = -totals.ravel()
    best = np.argpartition(costs, min(count, costs.size) - 1)[:count]
    rows, columns = np.unravel_index(best[np.argsort(costs[best])], totals.shape)
    return [
        ((*running[row][0], int(vocabulary[column])), float(totals[row, column]))
        for row, column in zip(rows, columns, strict=True)
    ]


def _best(beams: list[tuple[Tokens, float]], width: int, outcome: Found, scale: float) -> list[tuple[Tokens, float]]:
    """The best ``width`` beams. It notes the gap at the cut, which ``scale`` turns into summed log-probability."""
    beams = sorted(beams, key=lambda beam: -beam[1])
    if len(beams) > width:
        outcome.decided_by((beams[width - 1][1] - beams[width][1]) * scale)
    return beams[:width]
