"""How much a server's scores vary by rounding alone, measured without any of the paths that are under test.

The same request often repeats its rounding exactly, whatever the formats. A prompt that lacks one early word of an
unrelated sentence means nearly the same, but each later value is rounded anew. Both requests are plain ones, so a
fault of batching, caching or streaming cannot raise the floor that it is judged by. A fault of decoding can
at most double it, since the first token of each reply comes from prefill alone.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import numpy as np

from inferdiff.checks.itself.writing import knows_language, writer_if_any
from inferdiff.checks.judge import Judge
from inferdiff.checks.subject import Subject
from inferdiff.checks.traffic import at_most
from inferdiff.core.errors import NoOutput, NotRun
from inferdiff.core.listed_scores import Pairs, until_they_part
from inferdiff.core.measure import Measure
from inferdiff.core.serving import Server
from inferdiff.core.trace import Greedy
from inferdiff.judge import calibration, variation

_UNRELATED = 12
_LENGTH = 48
_LEFT_OUT = 5
_STEPS = 6
_PROMPTS = 8
_COARSER_DECODING = 2.0
"""Decoding may rightly vary this many times as much as prefill, which some engines run without a quantized cache."""
TRAFFIC = at_most(2 * _PROMPTS, tokens=_LENGTH + _STEPS)


def least_of(server: Server) -> float:
    """The floor that is assumed without measuring."""
    return variation.least_floor(server.info.precision)


def floor_of(subject: Subject, server: Server) -> float:
    """The median gap between two roundings of the same scores."""
    return subject.memo.get(_measured, functools.partial(_measured, subject, server))


def measures(judge: Judge, server: Server, pairs: Pairs, what: str) -> list[Measure]:
    """The gaps between two readings. The floor is measured only if the least one leaves any doubt."""
    assumed = variation.own_measures(pairs, least_of(server), what)
    if all(2 * measure.multiple <= measure.limit for measure in assumed):
        return assumed
    floor = floor_of(judge.subject, server)
    judge.evidence.note(f"Rounding alone moves this server's log-probabilities by up to about {floor:.2g}.")
    measured = variation.own_measures(pairs, floor, what)
    is_decided = _any_exceeded(measured) or not _any_exceeded(assumed)
    if not is_decided:
        require_usable(floor)
    return measured


def require_usable(floor: float) -> None:
    if floor > calibration.MOST_VARIATION:
        raise NotRun(f"an unrelated word moves this server's scores by {floor:.2g}, which would hide a fault")


def _any_exceeded(measures: list[Measure]) -> bool:
    return any(measure.exceeded for measure in measures)


def _measured(subject: Subject, server: Server) -> float:
    if not knows_language(subject):  # no word is unrelated to such a model
        return least_of(server)
    settings = Greedy(min(_STEPS, subject.inputs.longest // 4))
    of_prefill: Pairs = []
    of_decoding: Pairs = []
    for prompt in _prompts(subject):
        without_a_word = prompt[:_LEFT_OUT] + prompt[_LEFT_OUT + 1 :]
        with contextlib.suppress(NoOutput):
            whole, shortened = server.generate([prompt, without_a_word], settings)
            first, *later = until_they_part(whole, shortened)
            of_prefill.append(first)
            of_decoding += later
    of_both = max(least_of(server), _median_gap(of_prefill + of_decoding))
    return min(of_both, _COARSER_DECODING * max(least_of(server), _median_gap(of_prefill)))


def _median_gap(pairs: Pairs) -> float:
    gaps = variation.gaps(pairs)
    finite = gaps[np.isfinite(gaps)]
    return float(np.median(finite)) if len(finite) else 0.0


def _prompts(subject: Subject) -> Iterator[list[int]]:
    inputs = subject.inputs
    length = min(_LENGTH, inputs.longest // 2)
    writer = writer_if_any(subject)
    for number in range(_PROMPTS):
        if writer is None:
            yield inputs.prompt(length, 200 * number)
        else:
            unrelated = writer.start_of_a_text(number)[:_UNRELATED]
            yield [*writer.opening, *unrelated, *writer.passage(_PROMPTS + number)][:length]
