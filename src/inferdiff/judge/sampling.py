"""What a sampler's temperature, top-k and top-p make of log-probabilities, without keeping whole rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from inferdiff.core.trace import Floats, Ints

_EXACT = 128
"""This many of the likeliest tokens are kept one by one."""
_GROWTH = 1.05
"""The other tokens are kept in groups, each of which starts at this many times the rank of the one before."""


@dataclass(frozen=True, eq=False)
class Ranked:
    """Each position's distribution, the likeliest token first. Tokens of neighbouring ranks share a level."""

    levels: Floats
    """The mean score of each group of ranks."""
    counts: Ints
    """How many tokens each group has."""

    @classmethod
    def of(cls, logprobs: Floats) -> Ranked:
        size = logprobs.shape[-1]
        starts = np.unique(np.r_[:_EXACT, (_EXACT * _GROWTH ** np.arange(200)).astype(np.int64)])
        starts = starts[starts < size]
        counts = np.diff(starts, append=size)
        ordered = np.sort(np.maximum(logprobs, -1e4).astype(np.float32), axis=-1)[..., ::-1]
        return cls((np.add.reduceat(ordered, starts, axis=-1) / counts).astype(np.float32), counts)

    def processed(self, logprobs: Floats, temperature: float = 1.0, top_k: float = 0, top_p: float = 1.0) -> Floats:
        """Log-probabilities after the sampler's settings. The last two axes are positions, and some tokens of each."""
        normaliser = self._normaliser(temperature, top_k, top_p) - self._normaliser(1.0, 0, 1.0) / temperature
        return np.asarray(logprobs / temperature - normaliser[:, None])

    def _normaliser(self, temperature: float, top_k: float, top_p: float) -> Floats:
        best = self.levels[:, 0].astype(np.float64)
        weights = self.counts * np.exp((self.levels - best[:, None]) / temperature)
        if top_k:
            weights *= np.clip((top_k - (self.counts.cumsum() - self.counts)) / self.counts, 0, 1)
        if top_p < 1:
            room = top_p * weights.sum(axis=-1, keepdims=True) - (weights.cumsum(axis=-1) - weights)
            weights = np.where(self.counts == 1, weights * (room > 0), np.clip(room, 0, weights))
        return np.asarray(best / temperature + np.log(weights.sum(axis=-1)))
