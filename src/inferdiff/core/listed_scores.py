"""The log-probabilities that a server lists, as one mapping from ids for each position."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from inferdiff.core.errors import NoOutput
from inferdiff.core.serving import UNLISTED, Server
from inferdiff.core.trace import Greedy, Trace

Scores = dict[int, float]
"""The log-probabilities of some tokens at one position, by id."""

Pairs = list[tuple[Scores, Scores]]
"""For each position that was compared, the scores of both sides."""

_READ_AGAIN = 4
"""How many positions of an output are scored as a prompt, where each costs a request."""


@dataclass(frozen=True)
class BaselineSequence:
    """One greedy output of a baseline."""

    decoded: Trace
    prefilled: dict[int, Scores]
    """The scores that some of its positions got when all earlier tokens were sent as a prompt."""


class Baseline(Protocol):
    """Another server, or the recorded scores of one, which stands in for a model that is not at hand."""

    def vocabulary(self) -> int | None:
        """The number of its model's tokens, if it says."""

    def sequences(self, count: int) -> Iterable[BaselineSequence]:
        """A server is asked for so many outputs. A file gives all that it has."""


def scores_of(trace: Trace) -> list[Scores]:
    """At each position, the scores of the likeliest tokens, or else that of the chosen one. It may be empty."""
    if trace.top is None:
        assert trace.logprobs is not None
        return [{token: score} for token, score in zip(trace.tokens, trace.logprobs.tolist(), strict=True)]
    all_ids, all_scores = trace.top
    rows = zip(all_ids.tolist(), all_scores.tolist(), strict=True)
    return [{token: score for token, score in zip(*row, strict=True) if token != UNLISTED} for row in rows]


def until_they_part(one: Trace, other: Trace, start: int = 0) -> Pairs:
    """The scores of two outputs, up to and including the first position at which their tokens differ.

    The first of them continues from position ``start`` of the other.
    """
    pairs = []
    for position, pair in enumerate(zip(scores_of(one), scores_of(other)[start:], strict=False)):
        pairs.append(pair)
        if one.tokens[position] != other.tokens[start + position]:
            break
    return pairs


def prefilled(server: Server, prompt: Sequence[int], tokens: Sequence[int]) -> dict[int, Scores]:
    """The scores at positions of an output, with all earlier tokens sent as a prompt."""
    if server.info.traits.scores_prompts and len(tokens) > 1:
        one_pass = server.prefill([*prompt, *tokens[:-1]], len(tokens) - 1, None)
        return dict(enumerate(scores_of(one_pass), start=1))
    scores = {}
    for position in range(len(tokens) - 1, 0, -max(1, len(tokens) // _READ_AGAIN)):
        with contextlib.suppress(NoOutput):
            [reply] = server.generate([[*prompt, *tokens[:position]]], Greedy(1))
            scores[position] = scores_of(reply)[0]
    return scores
