"""What is kept of each sequence: a few scores at each position, of the engine, of the floor and of the truth."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from inferdiff.checks.comparison import Comparison
from inferdiff.core import suspects
from inferdiff.core.deferral import each
from inferdiff.core.errors import NotApplicable
from inferdiff.core.interfaces import Reference
from inferdiff.core.trace import Floats, Greedy, Ints, Trace
from inferdiff.judge import exact
from inferdiff.judge.floor import Floor, blocks, log_softmax, measure_floor
from inferdiff.judge.sampling import Ranked

ENGINE, FLOOR = 0, 1
"""The first axis of a sample's arrays. The floor lists its own tokens, so that it has the same bias from choosing."""
Changes = Mapping[str, float]
"""Other settings, by name. One of the model has a factor. One of the sampler, BOS and a shift have their value."""

TOP = 5
"""The most tokens whose scores are kept at one position."""
FEW_SEQUENCES = 8
_SAMPLER = (suspects.TEMPERATURE, suspects.TOP_K, suspects.TOP_P)
_SMALL_CHANGE = 0.03
_FAR = 1e9
"""The error that stands for one that is not finite."""


@dataclass(eq=False)
class Sample:
    """One sequence of a pool. The axes of its arrays are ``ENGINE`` or ``FLOOR``, the position, and the token."""

    trace: Trace
    """The engine's trace, without its rows of logits."""
    kept: Ints
    """The positions that are judged."""
    ids: Ints
    scores: Floats
    truth: Floats
    floor: Floor
    ranked: Ranked | None
    """What it takes to try the sampler's settings, if they are tried on this sample."""
    routes: tuple[Ints, ...] | None
    """The truth's choices of experts, where the engine hides its own."""
    name: str = ""
    """How a finding speaks of it, if not by its place in the pool."""
    flips: Floor | None = None
    """The floor that allows for tied experts, once a position has needed it."""
    _predicted: dict[object, Floats] = field(default_factory=dict)

    @property
    def noise(self) -> Floats:
        return self.floor.logprob[self.kept, None]

    def predicted(self, reference: Reference, changes: Changes) -> Floats:
        """The true scores of the same tokens, had the engine these settings."""
        key = tuple(changes.items())
        if key and key not in self._predicted:
            self._predicted[key] = self._predict(reference, changes)
        return self._predicted.get(key, self.truth)

    def _predict(self, reference: Reference, changes: Changes) -> Floats:
        name, value = next(iter(changes.items()))
        if name in _SAMPLER:
            assert self.ranked
            return self.ranked.processed(self.truth, **changes)
        if name == suspects.SHIFT and self.ids.shape[-1] == 1:
            return np.roll(self.truth, int(value), axis=1)
        trace = self.trace
        if self.routes and abs(value - 1) < _SMALL_CHANGE:
            trace = replace(trace, routes=self.routes)  # without the jumps that a router's other choices would add
        side_by_side = reference.altered(trace, name, value, self.kept, np.hstack([*self.ids]))
        return np.stack(np.split(side_by_side, 2, axis=-1))


def sample_of(judge: Comparison, trace: Trace, kept: Ints | None, name: str = "", *, ranks: bool) -> Sample:
    """Rescore a trace, and keep little of it. ``ranks`` says whether the sampler's settings will be tried on it."""
    if contradiction := exact.two_scores(trace):  # a sample holds one score for each token
        raise judge.finding("rule", contradiction, trace)
    rescored, floor = judge.rescore(trace)
    if rescored.chosen is not None:
        raise NotApplicable("this model's reference gives only the scores of given tokens")
    routes = None
    if trace.routes is None and rescored.routers:  # the floor must then have flipped experts too
        routes = tuple(router.chosen for router in rescored.routers)
        rescored = replace(rescored, plain=judge.sides.reference.freely_routed(trace))
        floor = measure_floor(rescored)
    if kept is None:
        kept = np.arange(len(trace.tokens))

    random = np.random.RandomState(len(trace.prompt))
    ids = []
    scores = []
    true_scores = []
    rankings = []
    for rows in blocks(kept, rescored.truth.shape[-1]):
        truth = log_softmax(rescored.truth[rows])
        plain = log_softmax(rescored.plain[rows])
        engines_ids, engines_scores = _engines_scores(trace, rows)
        width = engines_ids.shape[-1]
        lists_the_likeliest = width > 1 or isinstance(trace.settings, Greedy)
        floors_ids = _likeliest(plain, width) if lists_the_likeliest else _sampled(plain, random)
        ids.append([engines_ids, floors_ids])
        scores.append([engines_scores, np.take_along_axis(plain, floors_ids, -1)])
        true_scores.append([np.take_along_axis(truth, engines_ids, -1), np.take_along_axis(truth, floors_ids, -1)])
        if ranks:
            rankings.append(Ranked.of(truth))
    ranked = Ranked(np.concatenate([ranking.levels for ranking in rankings]), rankings[0].counts) if ranks else None
    return Sample(
        trace=replace(trace, logits=None),
        kept=kept,
        ids=np.concatenate(ids, axis=1),
        scores=np.concatenate(scores, axis=1),
        truth=np.concatenate(true_scores, axis=1),
        floor=floor,
        ranked=ranked,
        routes=routes,
        name=name,
    )


def _engines_scores(trace: Trace, rows: Ints) -> tuple[Ints, Floats]:
    """The ids and log-probabilities of up to ``TOP`` tokens at these positions, from the best that the trace has."""
    if trace.logits is not None:
        with np.errstate(invalid="ignore"):
            logprobs = log_softmax(trace.logits[rows])
        ids = _likeliest(logprobs, min(TOP, logprobs.shape[-1]))
        return ids, np.take_along_axis(logprobs, ids, -1)
    if trace.top is not None:
        return _top_with_the_chosen(trace, rows)
    assert trace.logprobs is not None
    return np.array(trace.tokens)[rows, None], trace.logprobs[rows, None]


def _top_with_the_chosen(trace: Trace, rows: Ints) -> tuple[Ints, Floats]:
    """The likeliest tokens. A chosen token that is not among them takes the last place, so that its score counts."""
    assert trace.top is not None
    ids = trace.top[0][rows, :TOP]
    scores = trace.top[1][rows, :TOP]
    if trace.logprobs is not None:
        tokens = np.array(trace.tokens)[rows]
        unlisted = (ids != tokens[:, None]).all(axis=-1)
        ids[unlisted, -1] = tokens[unlisted]
        scores[unlisted, -1] = trace.logprobs[rows][unlisted]
    return ids, scores


def _likeliest(logprobs: Floats, count: int) -> Ints:
    ids = np.argpartition(logprobs, -count, axis=-1)[:, -count:]
    return np.take_along_axis(ids, np.argsort(-np.take_along_axis(logprobs, ids, -1), axis=-1), -1)


def _sampled(logprobs: Floats, random: np.random.RandomState) -> Ints:
    """One token for each row, drawn by its probability."""
    cumulative = np.exp(logprobs).cumsum(axis=-1)[:, :-1]
    return np.asarray((cumulative < random.rand(len(logprobs), 1)).sum(axis=-1, keepdims=True))


class Table:
    """Samples as one array of positions, in multiples of the floor."""

    def __init__(self, samples: Iterable[Sample], reference: Reference) -> None:
        self.samples = list(samples)
        self._reference = reference
        self._width = min(sample.ids.shape[-1] for sample in self.samples)
        lengths = [len(sample.kept) for sample in self.samples]
        self.positions = sum(lengths)
        self.is_of_few = len(lengths) < FEW_SEQUENCES
        self.groups = np.arange(self.positions) if self.is_of_few else np.repeat(np.arange(len(lengths)), lengths)
        """The independent unit of each position. That is its sequence, unless there are too few for an interval."""
        self.noise = np.concatenate([sample.noise for sample in self.samples])

    def left(self, changes: Changes) -> Floats:
        """The error that remains if the engine has these settings. Only the engine's is meant to change."""
        return self._joined(lambda sample: sample.scores - sample.predicted(self._reference, changes))

    def moved(self, before: Changes, after: Changes) -> Floats:
        """How far the true scores move from the settings ``before`` to those ``after``."""

        def move(sample: Sample) -> Floats:
            start, end = each(functools.partial(sample.predicted, self._reference), (before, after))
            return end - start

        return self._joined(move)

    def first(self, count: int) -> Table:
        return Table(self.samples[:count], self._reference)

    def _joined(self, values_of: Callable[[Sample], Any]) -> Floats:
        with np.errstate(invalid="ignore"):
            parts: Sequence[Floats] = [values[..., : self._width] for values in each(values_of, self.samples)]
        return np.nan_to_num(np.concatenate(parts, axis=1) / self.noise, nan=_FAR, posinf=_FAR, neginf=-_FAR)
