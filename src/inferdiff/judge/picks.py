"""Whether tokens were picked as a sampler says: each from the allowed set, and all in the right proportions.

The test of the proportions is a likelihood ratio against a few wrong samplers. If the engine is right, that ratio's
expectation is at most 1. So it passes ``1 / rate`` with a probability of at most ``rate``, for any number of tokens.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from inferdiff.core.sampler import Drawn, Rules, Sampler
from inferdiff.core.trace import Floats, Ints
from inferdiff.judge import calibration
from inferdiff.judge.processors import processed
from inferdiff.judge.sampling import Ranked

_TILTS = (0.5, 0.7, 0.85, 1.2, 1.5, 2.5)
_SHARES = (0.01, 0.6, 0.8, 0.9, 0.96)
_STRAY = 0.005
"""The share of a wrong sampler's tokens that come from the right one, so that no single token rules it out."""
USUAL: Mapping[str, Sequence[float]] = {
    "temperature": (1.0, 0.0, 0.3, 0.5, 0.6, 0.7, 0.8, 1.3, 1.6),
    "top_k": (0, 20, 40, 50),
    "top_p": (1.0, 0.8, 0.9, 0.95),
    "min_p": (0.0, 0.05, 0.1),
}
_IMITATED = 100
_PER_SETTING = 2.0
"""By how much a setting must raise the log-likelihood, to be named."""


@dataclass(frozen=True, eq=False)
class Picks:
    """Positions after bias and penalties. The first axis has the lowest, the likeliest and the highest values."""

    rules: Rules
    counts: Ints
    levels: Floats
    chosen: Floats
    imitated: Floats
    hidden: Floats
    """The joint score of the tokens that the record could not have shown."""
    noise: Floats

    @classmethod
    def of(cls, sequences: Iterable[Drawn], sampler: Sampler, rules: Rules, wrong: Sampler | None = None) -> Picks:
        """With a ``wrong`` sampler, ``imitated`` holds what that one might have picked at the same positions."""
        parts, chance = [], np.random.default_rng(0)
        for drawn in sequences:
            (rows, margins), at = _bounds(drawn, sampler, rules), np.arange(len(drawn.tokens))
            others = _imitated(drawn, wrong, rules, chance) if wrong else drawn.tokens
            hidden = np.logaddexp.reduce(rows[len(rows) // 2][:, list(drawn.hidden)], axis=-1, initial=-np.inf)
            ranked, noise = Ranked.of(rows), np.full(len(at), drawn.noise)
            chosen, imitated = (rows[:, at, tokens] + margins for tokens in (drawn.tokens, others))
            parts.append((ranked.levels + margins[..., None], chosen, imitated, hidden, noise))
        levels, *rest = (np.concatenate(each, axis=int(each[0].ndim > 1)) for each in zip(*parts, strict=True))
        return cls(rules, ranked.counts, levels.astype(np.float64), *rest)

    def would_show(self, sampler: Sampler) -> bool:
        return not replace(self, chosen=self.imitated).follow(sampler)

    def outside(self, sampler: Sampler) -> Ints:
        """The positions whose token the sampler cannot have picked, however the scores were rounded."""
        last = self._kept(sampler, 0, 2) - 1
        last = np.minimum(last + (self.counts[last] > 1), len(self.counts) - 1)
        least = self.levels[0, np.arange(len(last)), last]
        return np.flatnonzero((self.chosen[2] < least) | np.isneginf(self.chosen[2]))

    def rank(self, at: int) -> int:
        return 1 + int(self.counts[self.levels[1, at] > self.chosen[1, at] + 1e-4].sum())

    def allowed(self, sampler: Sampler, at: int) -> int:
        return int(self.counts[: self._kept(sampler, 1, 1)[at]].sum())

    def doubt(self, sampler: Sampler) -> float:
        """The logarithm of the ratio. Beyond ``DOUBT`` the tokens do not follow the sampler."""
        if not sampler.temperature:
            return 0.0
        weights, own = self._weights(sampler, self._kept(sampler, 0, 2)), self._scaled(self.chosen[1], sampler)
        total, sure = weights.sum(axis=-1), self._weights(sampler, self._kept(sampler, 2, 0)).sum(axis=-1)
        ratios = [own ** (tilt - 1) / (self.counts * (weights / self.counts) ** tilt).sum(-1) for tilt in _TILTS]
        before = (weights.cumsum(axis=-1) - weights) / total[:, None]
        narrower = [(before < share).sum(axis=-1) for share in _SHARES]
        for kept in (*narrower, np.maximum(self._kept(sampler, 1, 1) - 1, 1)):
            inside = self.chosen[1] >= self.levels[1, np.arange(len(kept)), kept - 1] - 1e-4
            ties = self.levels[1] >= self.levels[1, np.arange(len(kept)), kept - 1, None] - 1e-4
            ratios.append((1 - _STRAY) * inside / (weights * ties).sum(axis=-1) + _STRAY / total)
        unseen = np.minimum(self._scaled(self.hidden, sampler) / sure, 1.0)
        logs = np.log(np.array(ratios) * sure * (1 - np.where(told := unseen < 0.5, unseen, 0)))
        logs = (logs - self.noise / sampler.temperature)[:, told].sum(axis=-1)
        return float(np.logaddexp.reduce(logs) - math.log(len(logs)))

    def follow(self, sampler: Sampler) -> bool:
        return not self.outside(sampler).size and self.doubt(sampler) < calibration.DOUBT

    def likelihood(self, sampler: Sampler) -> float:
        if self.outside(sampler).size:
            return -math.inf
        if not sampler.temperature:
            return 0.0
        total = self._weights(sampler, self._kept(sampler, 0, 2)).sum(axis=-1)
        return float(((self.chosen[1] - self.levels[1, :, 0]) / sampler.temperature - np.log(total)).sum())

    def likeliest(self, sampler: Sampler, free: Sequence[str]) -> Sampler | None:
        """The sampler with usual values for the ``free`` settings that explains the tokens best, if any does."""
        grid: Iterable[Any] = itertools.product(*([(name, value) for value in USUAL[name]] for name in free))
        fits = {(each := replace(sampler, **dict(values))): self.likelihood(each) for values in grid}
        best = max(fits, key=lambda each: fits[each] - _PER_SETTING * len(each.chosen()))
        return best if self.follow(best) else None

    def _kept(self, sampler: Sampler, head: int, rest: int) -> Ints:
        """How many levels are left at each position, if the likeliest tokens and the others are off as given."""
        first, others = self.levels[head], self.levels[rest]
        kept, temperature = np.full(len(first), len(self.counts) if sampler.temperature else 1), 1.0
        for step in self.rules.order if sampler.temperature else ():
            left = kept
            if step == "temperature":
                temperature = sampler.temperature
            elif step == "top_k" and sampler.top_k:
                left = np.minimum(kept, (self.counts.cumsum() - self.counts < sampler.top_k).sum())
            elif step == "min_p" and sampler.min_p:
                left = (others - first[:, :1] >= temperature * math.log(sampler.min_p)).sum(axis=-1)
            elif step == "top_p" and sampler.top_p < 1:
                mass, whole = (self.counts * np.exp((each - first[:, :1]) / temperature) for each in (first, others))
                total = (whole * (np.arange(len(self.counts)) < kept[:, None])).sum(axis=-1, keepdims=True)
                left = (mass.cumsum(axis=-1) - mass < sampler.top_p * total).sum(axis=-1)
            kept = np.clip(left, 1, kept)
        return kept

    def _scaled(self, scores: Floats, sampler: Sampler) -> Floats:
        return np.asarray(np.exp((scores.T - self.levels[1, :, 0]) / sampler.temperature).T)

    def _weights(self, sampler: Sampler, kept: Ints) -> Floats:
        weights = self.counts * self._scaled(self.levels[1], sampler)
        return np.asarray(weights * (np.arange(len(self.counts)) < kept[:, None]))


def _bounds(drawn: Drawn, sampler: Sampler, rules: Rules) -> tuple[Floats, Floats]:
    """Two terms whose sum is the lowest, the likeliest and the highest scores. Only the first must be sorted."""
    likeliest, slack = processed(drawn.logits, drawn, sampler, rules), drawn.slack + calibration.OWN_SCORES
    if not np.any(drawn.slack) and not drawn.shift:
        stretch = max(sampler.repetition_penalty, 1 / sampler.repetition_penalty)
        return likeliest[None], calibration.OWN_SCORES * stretch * np.array([[-1.0], [0.0], [1.0]])
    shifts = (-drawn.shift, drawn.shift) if drawn.shift and sampler.repetition_penalty != 1 else (0.0,)
    low, high = (
        [processed(drawn.logits + sign * slack + shift, drawn, sampler, rules) - shift for shift in shifts]
        for sign in (-1, 1)
    )
    return np.stack([np.min(low, axis=0), likeliest, np.max(high, axis=0)]), np.zeros((3, 1))


def _imitated(drawn: Drawn, sampler: Sampler, rules: Rules, chance: np.random.Generator) -> Ints:
    rows = processed(drawn.logits, drawn, sampler, rules)
    count = min(_IMITATED, rows.shape[-1])
    ids = np.argpartition(-rows, count - 1)[:, :count]
    ids = np.take_along_axis(ids, np.argsort(-np.take_along_axis(rows, ids, -1)), -1)
    best, nothing = np.take_along_axis(rows, ids, -1), np.zeros(0)
    kept = Picks(rules, np.ones(count, int), best[None], *[nothing] * 4)._kept(sampler, 0, 0)
    scores = best + sampler.temperature * chance.gumbel(size=best.shape)
    picked: Ints = ids[range(len(ids)), np.where(np.arange(count) < kept[:, None], scores, -np.inf).argmax(axis=-1)]
    return picked
