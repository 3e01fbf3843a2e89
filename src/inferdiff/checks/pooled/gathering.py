"""Ask an engine for more and more positions, until the answer is clear or there are enough."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

from inferdiff.checks.pooled.pool import Pool
from inferdiff.checks.subject import Judge, Subject
from inferdiff.core.errors import NoOutput, NotRun
from inferdiff.core.trace import Greedy, Trace
from inferdiff.inputs.corpus import sequences_for

_LEAST = 16
"""Sequences. With fewer, the interval of a bias is too wide."""
_CONTEXT = 4
"""Tokens that are not scored, since hardly any setting moves the first ones."""


def pool_of(judge: Judge) -> Pool:
    subject, pool = judge.subject, Pool(judge, judge.subject.plugin.title)
    effort = subject.effort
    traces, wanted = _traces(subject, min(effort.pooled_length, subject.inputs.longest - 1)), _LEAST
    for count, trace in enumerate(traces, start=1):
        pool.add(trace)
        if pool.samples[0].floor.is_fine and count >= effort.pooled_in_float32:
            break
        if count == wanted:
            if count >= effort.pooled[1] or (count >= effort.pooled[0] and pool.is_clear):
                break
            wanted *= 2
    if not pool.samples:
        raise NotRun("the engine generated nothing")
    return pool


def _traces(subject: Subject, length: int) -> Iterator[Trace]:
    """One pass gives a score at every position, so an engine generates only if it has no such pass."""
    sequences = sequences_for(subject.text, subject.inputs.vocabulary, length, subject.options.seed)
    for tokens in itertools.islice(sequences, 2 * subject.effort.pooled[1]):
        if "one_pass" in subject.pairing.offers:
            yield subject.engine.prefill(tokens, max(1, len(tokens) - _CONTEXT), None)
        else:
            given = len(tokens) // 2
            with contextlib.suppress(NoOutput):
                yield from (each for each in subject.engine.generate([tokens[:given]], Greedy(given)) if each.tokens)
