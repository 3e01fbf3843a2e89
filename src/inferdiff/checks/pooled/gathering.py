"""Ask an engine for more and more positions, until the answer is clear or there are enough."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from inferdiff.checks.judge import Judge
from inferdiff.checks.pooled.pool import Pool
from inferdiff.core.deferral import each
from inferdiff.core.errors import NoOutput, NoTime, NotRun, Postponed
from inferdiff.core.interfaces import Engine
from inferdiff.core.time_limit import NO_TIME_LEFT, TimeLimit
from inferdiff.core.trace import Greedy, Trace
from inferdiff.inputs.corpus import sequences_for
from inferdiff.inputs.effort import Effort
from inferdiff.judge.floor import is_fine

_LEAST = 16
"""The sequences at the first look. With fewer, the interval of a bias is too wide."""
_UNSCORED = 4
"""The first tokens of a pass are not scored, since hardly any setting moves them."""
_FOR_A_CAUSE = 4
"""So many sequences give a good estimate of a grossly wrong setting. Each costs a dozen passes to find it."""
_SHARE_OF_THE_TIME = 0.35
"""How much of the time that is left it may take, when time is short and nothing looks wrong."""


def pool_of(judge: Judge) -> Pool:
    """A pool that is filled from the engine's plain path."""
    subject = judge.subject
    pool = Pool(judge, subject.plugin.title)
    effort = subject.effort
    length = min(effort.pooled_length, subject.inputs.longest - 1)
    sequences = sequences_for(subject.text, subject.inputs.vocabulary, length, subject.options.seed)
    traces = _traces(
        subject.engine,
        itertools.islice(sequences, 2 * effort.pooled[1]),
        has_one_pass="one_pass" in subject.pairing.offers,
    )
    try:
        _fill(
            pool, traces, _all_at_once(effort) if subject.deferral.is_recording else effort, judge.evidence.time_limit
        )
    except NoTime:
        if not pool.samples:
            raise
        pool.was_cut_short = True
    except BaseException:  # such as Ctrl-C: the result still says what had been compared
        if pool.samples:
            pool.record()
        raise
    if not pool.samples:
        raise NotRun("the engine generated nothing")
    return pool


def _all_at_once(effort: Effort) -> Effort:
    _, most = effort.pooled
    return replace(effort, pooled=(most, most))


def _fill(pool: Pool, traces: Iterator[Trace], effort: Effort, limit: TimeLimit) -> None:
    """Add traces until the verdict is clear, which is asked each time that their number has doubled."""
    fewest, most = effort.pooled
    next_look = _LEAST
    start = time.time()
    own_seconds = _SHARE_OF_THE_TIME * limit.seconds_left
    for count, trace in enumerate(traces, start=1):
        try:
            pool.add(trace)
        except Postponed:
            _ask_ahead(pool, itertools.islice(traces, _next_sweeps_end(trace, count, effort) - count))
            raise
        limit.enforce()
        if pool.samples[0].floor.is_fine and count >= effort.pooled_in_float32:
            return
        if count == next_look:
            if count >= most or (count >= fewest and pool.is_clear):
                return
            next_look *= 2
        if limit.is_short():
            is_suspicious = pool.is_suspicious
            spent = time.time() - start
            if pool.is_plainly_wrong and (count >= _FOR_A_CAUSE or spent > own_seconds / _FOR_A_CAUSE):
                return  # the rest of the time goes to naming the cause
            seconds_left = limit.seconds_left if is_suspicious else own_seconds - spent
            if spent / count > seconds_left:
                raise NoTime(NO_TIME_LEFT)


def _next_sweeps_end(trace: Trace, count: int, effort: Effort) -> int:
    """Up to which sequence one sweep goes: the first look, and after that all that a verdict may take."""
    fewest, most = effort.pooled
    if is_fine(trace.precision):
        return effort.pooled_in_float32
    return fewest if count <= fewest else most


def _ask_ahead(pool: Pool, traces: Iterable[Trace]) -> None:
    with contextlib.suppress(Postponed):
        each(pool.add, traces)


def _traces(engine: Engine, sequences: Iterable[Sequence[int]], *, has_one_pass: bool) -> Iterator[Trace]:
    """The engine's scores for the sequences. It generates only if it has no pass that scores every position."""
    for tokens in sequences:
        if has_one_pass:
            yield engine.prefill(tokens, max(1, len(tokens) - _UNSCORED), None)
        else:
            half = len(tokens) // 2
            with contextlib.suppress(NoOutput):
                yield from (trace for trace in engine.generate([tokens[:half]], Greedy(half)) if trace.tokens)
