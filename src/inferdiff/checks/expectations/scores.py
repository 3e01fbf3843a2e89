"""The assertion for a finding in the tokens or scores of one call.

An assertion is used only if the finding's own trace fails it. So a script cannot be green on the engine that was red.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from inferdiff.checks.expectations import pinning
from inferdiff.checks.judge import Judge
from inferdiff.core.calls import Call, Converse, Generate, Reuse, Search
from inferdiff.core.compared import MIN_POSITIONS
from inferdiff.core.errors import Finding
from inferdiff.core.recorder import Origin
from inferdiff.core.trace import Beam, Floats, Greedy, Rescored, Tokens, Trace
from inferdiff.engines.scripts import Assertion, NeedsInferdiff
from inferdiff.judge import rounding
from inferdiff.judge.exact import first_difference
from inferdiff.judge.floor import Floor, distance, largest_rounding_error, log_softmax, measure_floor
from inferdiff.judge.search import slow_search

_MASKED = -1e4
"""A logit below this is one that the model itself masks out."""


def call_and_assertion(finding: Finding, judge: Judge, has_a_plain_pass: bool) -> tuple[Call, int, Assertion]:
    """The call that the script makes, the row of it that is wrong, and how the script tells."""
    if finding.kind == "drift":
        golden_call, from_the_golden = pinning.from_the_golden(judge)
        return golden_call, 0, from_the_golden
    origin: Origin = finding.origin
    trace = origin.trace
    row = origin.row or 0
    if trace is None:
        raise NeedsInferdiff("no single output of the call shows it")
    call = _without_later_rows(origin.call, row)
    if exact := _exact_assertion(finding, origin, trace):
        return call, row, exact
    if finding.kind == "floor":
        return call, row, _of_a_ruined_pass(trace, judge.sides.reference.rescore(trace), has_a_plain_pass)
    if isinstance(call, Converse) and row and not has_a_plain_pass:
        # Expected values for a turn hold only if a right engine gives the same answers before it.
        for earlier_row, earlier_trace in enumerate(judge.sides.recorder.run(call)[:row]):
            shorter = _without_later_rows(call, earlier_row)
            with contextlib.suppress(NeedsInferdiff):
                return _of_wrong_scores(shorter, earlier_row, earlier_trace, judge, has_a_plain_pass)
    return _of_wrong_scores(call, row, trace, judge, has_a_plain_pass)


def _of_wrong_scores(
    call: Call, row: int, trace: Trace, judge: Judge, has_a_plain_pass: bool
) -> tuple[Call, int, Assertion]:
    comparable = judge.comparable(trace)
    if comparable is not trace:
        if not isinstance(call, Generate):
            raise NeedsInferdiff("its call crosses the length at which RoPE changes")
        call = call.changed(new_tokens=len(comparable.tokens))
    assertion = next(_failed_assertions(call, comparable, judge, has_a_plain_pass), None)
    if assertion is None:
        raise NeedsInferdiff("no single score is wrong beyond doubt: it takes the judge's whole measure")
    if isinstance(call, Converse) and row and not assertion.fits_any_model:
        assertion = replace(assertion, expected=assertion.expected | {"history": trace.settings.prefix})
    return call, row, assertion


def _without_later_rows(call: Call, row: int) -> Call:
    """Turns and endings run one after the other, so those after the wrong one cannot matter."""
    if isinstance(call, Converse):
        return call.with_arguments(turns=call.turns[: row + 1])
    if isinstance(call, Reuse):
        return call.with_arguments(endings=call.endings[: row + 1])
    return call


def _exact_assertion(finding: Finding, origin: Origin, trace: Trace) -> Assertion | None:
    """For a finding that needs no tolerance, since the judge has ruled a tie out."""
    is_a_search = isinstance(origin.call, Search)
    if finding.kind in ("rule", "ranking"):
        return Assertion("rule", {"rule": finding.rule, "is_a_search": is_a_search}, fits_any_model=True)
    if finding.kind == "search":
        beam = trace.tokens if origin.expected is None else origin.expected
        return Assertion("beam_found", {"beam": beam, "belongs": origin.expected is not None})
    if finding.kind == "tokens" and origin.expected is not None:
        position = first_difference(trace.tokens, origin.expected) or 0
        return _same_tokens(origin.expected[: position + 1], position, is_a_search=is_a_search)
    return None


def _same_tokens(expected: Sequence[int], position: int, *, is_a_search: bool = False) -> Assertion:
    return Assertion("tokens", {"tokens": expected, "position": position, "is_a_search": is_a_search})


def _of_a_ruined_pass(trace: Trace, rescored: Rescored, has_a_plain_pass: bool) -> Assertion:
    """Even the reference's pass in the model's dtype is too far from the truth, so it gives no noise floor."""
    if trace.logits is None or isinstance(trace.settings, Beam):
        raise NeedsInferdiff("only inferdiff's own reference shows it on this path")
    if not np.isfinite(trace.logits.max(axis=-1)).all():
        return Assertion("finite", fits_any_model=True)
    tolerance = _short(largest_rounding_error(rescored))
    if has_a_plain_pass and np.median(distance(trace.logits, rescored.truth)) > tolerance:
        values = {"measure": "median", "tolerance": tolerance, "needs_float64": trace.precision.weights == "float32"}
        return Assertion("plain_logits", values, fits_any_model=True)
    raise NeedsInferdiff("only inferdiff's own reference shows it on this path")


def _failed_assertions(call: Call, trace: Trace, judge: Judge, has_a_plain_pass: bool) -> Iterator[Assertion]:
    """The assertions that this trace fails, the plainest first."""
    rescored = judge.sides.reference.rescore(trace)
    floor = measure_floor(rescored)
    if trace.routes is not None and not floor.is_fine:  # a script cannot follow the engine's routing
        floor = judge.floor_with_flips(replace(trace, routes=None))
    if isinstance(trace.settings, Beam):
        yield from _of_a_beam_score(trace, trace.settings, rescored, floor, judge, has_a_plain_pass)
    if has_a_plain_pass:
        yield from _against_a_plain_pass(trace, rescored, floor)
    if isinstance(call, Search):
        return
    if pinned := pinning.from_the_reference(trace, rescored, floor):
        yield pinned
    if isinstance(trace.settings, Greedy):
        yield from _of_a_wrong_choice(trace, rescored, floor)


def _against_a_plain_pass(trace: Trace, rescored: Rescored, floor: Floor) -> Iterator[Assertion]:
    if trace.logits is None or (rescored.truth < _MASKED).any():
        return
    errors = distance(trace.logits, rescored.truth)
    limit = rounding.limit_of_the_worst(floor.limit("logits/worst"), len(errors))
    worst = _short(limit * floor.logits.max())
    if errors.max() > worst:
        yield Assertion("plain_logits", {"measure": "max", "tolerance": worst}, fits_any_model=True)
    median = _short(floor.limit("logits/median") * np.median(floor.logits))
    if len(errors) >= MIN_POSITIONS and np.sort(errors)[(len(errors) - 1) // 2] > median:  # as torch takes it
        yield Assertion("plain_logits", {"measure": "median", "tolerance": median}, fits_any_model=True)


def _of_a_wrong_choice(trace: Trace, rescored: Rescored, floor: Floor) -> Iterator[Assertion]:
    """The first token that is not the reference's best, unless the best two are tied."""
    best = rescored.truth.argmax(axis=-1).tolist()
    position = first_difference(trace.tokens, best)
    if position is not None:
        second, first = np.sort(rescored.truth[position])[-2:]
        if first - second > floor.limit("choice") * floor.token[position]:
            yield _same_tokens(best[: position + 1], position)


def _of_a_beam_score(
    trace: Trace, settings: Beam, rescored: Rescored, floor: Floor, judge: Judge, has_a_plain_pass: bool
) -> Iterator[Assertion]:
    assert trace.score is not None
    reported = trace.score * trace.divisor
    total = _total(trace, rescored)
    stretch = settings.new_tokens / len(trace.tokens)  # the other beams may be longer
    tolerance = _short(floor.limit("beam-score") * floor.of_sum(total) * stretch)
    if not abs(reported - total) <= tolerance:
        if has_a_plain_pass:
            yield Assertion("plain_beams", {"tolerance": tolerance}, fits_any_model=True)
        else:
            totals = _totals_of_right_beams(trace.prompt, settings, judge) | {trace.tokens: total}
            listed = [[tokens, round(logprob, 7)] for tokens, logprob in totals.items()]
            yield Assertion("beam_scores", {"totals": listed, "tolerance": tolerance})
    if has_a_plain_pass and trace.logprobs is not None:
        own_sum = rounding.own_sum(reported, trace.logprobs, floor)
        tolerance = _short(own_sum.limit * own_sum.floor * stretch)
        if not own_sum.multiple * own_sum.floor <= tolerance:
            yield Assertion("own_sum", {"tolerance": tolerance}, fits_any_model=True)


def _total(trace: Trace, rescored: Rescored) -> float:
    """The true log-probability of the trace's tokens."""
    if rescored.chosen is not None:
        return float(rescored.chosen.sum())
    return float(log_softmax(rescored.truth)[np.arange(len(trace.tokens)), trace.tokens].sum())


def _totals_of_right_beams(prompt: Tokens, settings: Beam, judge: Judge) -> dict[Tokens, float]:
    """The beams that a right engine finds, with their log-probabilities. The script needs them once it is fixed."""
    reference = judge.sides.reference

    def step(outputs: Sequence[Tokens]) -> Floats:
        return log_softmax(reference.next_logits(prompt, outputs, settings)[0])

    search = slow_search(step, settings, lambda length: judge.sides.recorder.beam_divisor(length, settings))
    beams = [tokens for tokens, _ in search.beams]
    return dict(zip(beams, map(float, reference.totals(prompt, beams, settings)), strict=True))


def _short(tolerance: float) -> float:
    return float(f"{tolerance:.2g}")
