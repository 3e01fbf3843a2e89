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

_LOW, _MID, _HIGH = range(3)
"""Along the first axis of scores: the lowest values that rounding allows, the likeliest ones, and the highest."""
_TILTS = (0.5, 0.7, 0.85, 1.2, 1.5, 2.5)
"""Some wrong samplers raise the right probabilities to these powers, as a wrong temperature does."""
_SHARES = (0.01, 0.6, 0.8, 0.9, 0.96)
"""Other wrong samplers keep only this share of the right probability mass, as too narrow a cut does."""
_STRAY = 0.005
"""The share of a wrong sampler's tokens that come from the right one, so that no single token rules it out."""
USUAL: Mapping[str, Sequence[float]] = {
    "temperature": (1.0, 0.0, 0.3, 0.5, 0.6, 0.7, 0.8, 1.3, 1.6),
    "top_k": (0, 20, 40, 50),
    "top_p": (1.0, 0.8, 0.9, 0.95),
    "min_p": (0.0, 0.05, 0.1),
}
_IMITATED = 100
"""An imitated sampler picks among this many of the best tokens."""
_PER_SETTING = 2.0
"""By how much a setting must raise the log-likelihood, to be named."""


@dataclass(frozen=True, eq=False)
class Picks:
    """The tokens that an engine picked, with each position's scores after bias and penalties.

    The first axis of ``levels``, ``chosen`` and ``imitated`` is ``_LOW``, ``_MID``, ``_HIGH``. The second is positions.
    """

    rules: Rules
    counts: Ints
    """How many tokens share each level."""
    levels: Floats
    """Each position's scores, the best first, as ``Ranked`` groups them."""
    chosen: Floats
    """The score of the token that was picked."""
    imitated: Floats
    """The score of the token that a wrong sampler would have picked."""
    hidden: Floats
    """The joint score of the tokens that the record could not have shown."""
    noise: Floats

    @classmethod
    def of(cls, sequences: Iterable[Drawn], sampler: Sampler, rules: Rules, wrong: Sampler | None = None) -> Picks:
        """Gather the positions of all sequences. ``imitated`` holds what a ``wrong`` sampler might pick at them."""
        random = np.random.default_rng(0)
        levels = []
        chosen = []
        imitated = []
        hidden = []
        noise = []
        for drawn in sequences:
            rows, margins = _bounds(drawn, sampler, rules)
            positions = np.arange(len(drawn.tokens))
            wrong_tokens = _imitated(drawn, wrong, rules, random) if wrong else drawn.tokens
            likeliest_rows = rows[len(rows) // 2]
            ranked = Ranked.of(rows)
            levels.append(ranked.levels + margins[..., None])
            chosen.append(rows[:, positions, drawn.tokens] + margins)
            imitated.append(rows[:, positions, wrong_tokens] + margins)
            hidden.append(np.logaddexp.reduce(likeliest_rows[:, list(drawn.hidden)], axis=-1, initial=-np.inf))
            noise.append(np.full(len(positions), drawn.noise))
        return cls(
            rules,
            levels=np.concatenate(levels, axis=1).astype(np.float64),
            counts=ranked.counts,
            chosen=np.concatenate(chosen, axis=1),
            imitated=np.concatenate(imitated, axis=1),
            hidden=np.concatenate(hidden),
            noise=np.concatenate(noise),
        )

    def would_show(self, sampler: Sampler) -> bool:
        """Whether the test would have caught the wrong sampler that was imitated."""
        return not replace(self, chosen=self.imitated).follow(sampler)

    def outside(self, sampler: Sampler) -> Ints:
        """The positions whose token the sampler cannot have picked, however the scores were rounded."""
        last = self._kept(sampler, _LOW, _HIGH) - 1
        last = np.minimum(last + (self.counts[last] > 1), len(self.counts) - 1)
        least = self.levels[_LOW, np.arange(len(last)), last]
        return np.flatnonzero((self.chosen[_HIGH] < least) | np.isneginf(self.chosen[_HIGH]))

    def rank(self, position: int) -> int:
        """The rank of the picked token at a position, from 1."""
        better = self.levels[_MID, position] > self.chosen[_MID, position] + 1e-4
        return 1 + int(self.counts[better].sum())

    def allowed(self, sampler: Sampler, position: int) -> int:
        """How many tokens the sampler may pick from at a position."""
        kept = self._kept(sampler, _MID, _MID)[position]
        return int(self.counts[:kept].sum())

    def doubt(self, sampler: Sampler) -> float:
        """The logarithm of the likelihood ratio. Beyond ``DOUBT`` the tokens do not follow the sampler."""
        if not sampler.temperature:
            return 0.0
        weights = self._weights(sampler, self._kept(sampler, _LOW, _HIGH))
        surely_kept = self._weights(sampler, self._kept(sampler, _HIGH, _LOW)).sum(axis=-1)
        ratios = self._tilted_ratios(sampler, weights) + self._narrowed_ratios(sampler, weights)
        hidden_share = np.minimum(self._scaled(self.hidden, sampler) / surely_kept, 1.0)
        telling = hidden_share < 0.5
        log_ratios = np.log(np.array(ratios) * surely_kept * (1 - np.where(telling, hidden_share, 0)))
        by_wrong_sampler = (log_ratios - self.noise / sampler.temperature)[:, telling].sum(axis=-1)
        return float(np.logaddexp.reduce(by_wrong_sampler) - math.log(len(by_wrong_sampler)))

    def _tilted_ratios(self, sampler: Sampler, weights: Floats) -> list[Floats]:
        """For each of ``_TILTS``: the picked token's probability under that sampler, divided by its right weight."""
        chosen_weight = self._scaled(self.chosen[_MID], sampler)
        ratios = []
        for tilt in _TILTS:
            tilted_total = (self.counts * (weights / self.counts) ** tilt).sum(-1)
            ratios.append(chosen_weight ** (tilt - 1) / tilted_total)
        return ratios

    def _narrowed_ratios(self, sampler: Sampler, weights: Floats) -> list[Floats]:
        """As ``_tilted_ratios``, for samplers that keep one of ``_SHARES``, and for one that keeps a level too few."""
        total = weights.sum(axis=-1)
        share_before = (weights.cumsum(axis=-1) - weights) / total[:, None]
        cuts = [(share_before < share).sum(axis=-1) for share in _SHARES]
        cuts.append(np.maximum(self._kept(sampler, _MID, _MID) - 1, 1))
        ratios = []
        for kept in cuts:
            threshold = self.levels[_MID, np.arange(len(kept)), kept - 1] - 1e-4
            chosen_is_kept = self.chosen[_MID] >= threshold
            level_is_kept = self.levels[_MID] >= threshold[:, None]
            ratios.append((1 - _STRAY) * chosen_is_kept / (weights * level_is_kept).sum(axis=-1) + _STRAY / total)
        return ratios

    def follow(self, sampler: Sampler) -> bool:
        """Whether the tokens follow the sampler: all are allowed, and in the right proportions."""
        return not self.outside(sampler).size and self.doubt(sampler) < calibration.DOUBT

    def likelihood(self, sampler: Sampler) -> float:
        """The log-likelihood of the picked tokens under a sampler."""
        if self.outside(sampler).size:
            return -math.inf
        if not sampler.temperature:
            return 0.0
        total = self._weights(sampler, self._kept(sampler, _LOW, _HIGH)).sum(axis=-1)
        below_best = self.chosen[_MID] - self.levels[_MID, :, 0]
        return float((below_best / sampler.temperature - np.log(total)).sum())

    def likeliest(self, sampler: Sampler, free: Sequence[str]) -> Sampler | None:
        """The sampler with usual values for the ``free`` settings that explains the tokens best, if any does."""
        grid: Iterable[Any] = itertools.product(*(USUAL[name] for name in free))
        fits = {}
        for values in grid:
            candidate = replace(sampler, **dict(zip(free, values, strict=True)))
            fits[candidate] = self.likelihood(candidate) - _PER_SETTING * len(candidate.chosen())
        best = max(fits, key=lambda candidate: fits[candidate])
        return best if self.follow(best) else None

    def _kept(self, sampler: Sampler, head_bound: int, tail_bound: int) -> Ints:
        """How many levels the sampler's cuts leave at each position.

        The likeliest tokens have their scores at ``head_bound``, and the others at ``tail_bound``. So ``_LOW, _HIGH``
        gives the most that rounding could keep, and ``_HIGH, _LOW`` the fewest.
        """
        head = self.levels[head_bound]
        tail = self.levels[tail_bound]
        if not sampler.temperature:
            return np.full(len(head), 1)
        best = head[:, :1]
        kept = np.full(len(head), len(self.counts))
        temperature = 1.0
        for step in self.rules.order:
            left = kept
            if step == "temperature":
                temperature = sampler.temperature
            elif step == "top_k" and sampler.top_k:
                left = np.minimum(kept, (self.counts.cumsum() - self.counts < sampler.top_k).sum())
            elif step == "min_p" and sampler.min_p:
                left = (tail - best >= temperature * math.log(sampler.min_p)).sum(axis=-1)
            elif step == "top_p" and sampler.top_p < 1:
                head_mass = self.counts * np.exp((head - best) / temperature)
                tail_mass = self.counts * np.exp((tail - best) / temperature)
                total = (tail_mass * self._first_levels(kept)).sum(axis=-1, keepdims=True)
                left = (head_mass.cumsum(axis=-1) - head_mass < sampler.top_p * total).sum(axis=-1)
            kept = np.clip(left, 1, kept)
        return kept

    def _first_levels(self, kept: Ints) -> np.typing.NDArray[np.bool_]:
        """A mask of the first ``kept`` levels of each position."""
        return np.arange(len(self.counts)) < kept[:, None]

    def _scaled(self, scores: Floats, sampler: Sampler) -> Floats:
        """Scores as weights at the sampler's temperature, with 1 for the best token of each position."""
        return np.asarray(np.exp((scores.T - self.levels[_MID, :, 0]) / sampler.temperature).T)

    def _weights(self, sampler: Sampler, kept: Ints) -> Floats:
        """The joint weight of each level's tokens, or zero beyond the first ``kept`` levels."""
        weights = self.counts * self._scaled(self.levels[_MID], sampler)
        return np.asarray(weights * self._first_levels(kept))


def _bounds(drawn: Drawn, sampler: Sampler, rules: Rules) -> tuple[Floats, Floats]:
    """Rows and margins whose sum is the lowest, the likeliest and the highest scores. Only the rows need sorting."""
    likeliest = processed(drawn.logits, drawn, sampler, rules)
    if not np.any(drawn.slack) and not drawn.shift:
        stretch = max(sampler.repetition_penalty, 1 / sampler.repetition_penalty)
        return likeliest[None], calibration.OWN_SCORES * stretch * np.array([[-1.0], [0.0], [1.0]])
    slack = drawn.slack + calibration.OWN_SCORES
    shifts = (-drawn.shift, drawn.shift) if drawn.shift and sampler.repetition_penalty != 1 else (0.0,)
    low = [processed(drawn.logits - slack + shift, drawn, sampler, rules) - shift for shift in shifts]
    high = [processed(drawn.logits + slack + shift, drawn, sampler, rules) - shift for shift in shifts]
    return np.stack([np.min(low, axis=0), likeliest, np.max(high, axis=0)]), np.zeros((3, 1))


def _imitated(drawn: Drawn, sampler: Sampler, rules: Rules, random: np.random.Generator) -> Ints:
    """A token for each position of ``drawn``, picked as the sampler would, by the Gumbel-max trick."""
    rows = processed(drawn.logits, drawn, sampler, rules)
    count = min(_IMITATED, rows.shape[-1])
    unsorted_ids = np.argpartition(-rows, count - 1)[:, :count]
    order = np.argsort(-np.take_along_axis(rows, unsorted_ids, -1))
    ids = np.take_along_axis(unsorted_ids, order, -1)
    best = np.take_along_axis(rows, ids, -1)
    unused = np.zeros(0)
    ranking = Picks(rules, np.ones(count, int), best[None], chosen=unused, imitated=unused, hidden=unused, noise=unused)
    kept = ranking._kept(sampler, 0, 0)  # it has one bound only
    noisy = best + sampler.temperature * random.gumbel(size=best.shape)
    winners = np.where(ranking._first_levels(kept), noisy, -np.inf).argmax(axis=-1)
    picked: Ints = ids[range(len(ids)), winners]
    return picked
