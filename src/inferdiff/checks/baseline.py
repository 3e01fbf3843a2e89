"""A server against another, against recorded scores or against itself, where there is no model to compute a floor."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Sequence

from inferdiff.checks.subject import Judge
from inferdiff.core import tags
from inferdiff.core.compared import MIN_POSITIONS, Against, Aspect
from inferdiff.core.errors import Finding, NotRun, UsageError
from inferdiff.core.paths import user_path
from inferdiff.core.trace import Floats, Greedy, Precision, Trace
from inferdiff.engines.recorded import reading
from inferdiff.engines.recorded.recording import Scores, entries_of, prefilled, scores_of
from inferdiff.engines.server.describing import with_ids
from inferdiff.engines.server.engine import ServerEngine
from inferdiff.engines.server.served import Served
from inferdiff.inputs.corpus import sequences_for
from inferdiff.judge import exact, variation
from inferdiff.models.urls import is_url

_SEQUENCES, _STEPS = 16, 32
_RESTARTS = 3
"""How often a candidate is led back to the baseline's tokens, after it has chosen another."""


def as_the_baseline(judge: Judge, engine: ServerEngine, baseline: str) -> None:
    pairs: list[tuple[Scores, Scores]] = []
    own: list[tuple[Scores, Scores]] = []
    served = with_ids(baseline, judge.subject.options.timeout) if is_url(baseline) else reading.server_of(baseline)
    if served.vocabulary not in (None, size := engine.served.vocabulary) and size:
        raise UsageError(f"The two serve different models: {served.vocabulary:,} tokens against {size:,}.")
    for where, fields in _entries(judge, served):
        if reading.AGAIN not in fields:  # sampled tokens would part from the server's at once
            raise UsageError(f"{where} is not from `inferdiff record`. Other scores are compared with their model.")
        if record := reading.record_of(where, fields, Precision.plain("float32")):
            theirs = dict(enumerate(scores_of(record)))
            ours = _along(engine, record)
            pairs += [(theirs[at], ours[at]) for at in theirs.keys() & ours.keys()]
            own += [
                (theirs[at], row) for at, row in reading.listed_again(where, fields).items() if at in theirs and row
            ]
            judge.evidence.cases += 1
    what = "the log-probabilities differ from the baseline's"
    between = "its prefill and its decoding"
    _conclude(judge, engine, Against.BASELINE, variation.gaps(pairs), variation.gaps(own), what, between)


def decoding_as_prefill(judge: Judge, engine: ServerEngine) -> None:
    inputs, subject = judge.subject.inputs, judge.subject
    sequences = sequences_for(subject.text, inputs.vocabulary, min(2 * _STEPS, inputs.longest // 2), inputs.seed)
    prompts, settings = [*itertools.islice(sequences, _SEQUENCES // 2)], Greedy(min(_STEPS, inputs.longest // 2))
    replies = engine.generate(prompts, settings)
    pairs = [
        (scores_of(each)[at], row)
        for each in replies
        for at, row in prefilled(engine, each.prompt, each.tokens).items()
    ]
    try:
        own = [pair for both in zip(replies, engine.crowd(prompts, settings), strict=True) for pair in _shared(*both)]
    except NotRun:  # it takes one request at a time
        own = []
    judge.evidence.cases = len(prompts)
    what = "the log-probabilities of decoding differ from those of the same tokens as a prompt"
    between = "requests alone and under load"
    _conclude(judge, engine, Against.ITSELF, variation.gaps(pairs), variation.gaps(own), what, between)


def _entries(judge: Judge, served: Served) -> Iterator[tuple[str, reading.Fields]]:
    options = judge.subject.options
    if not is_url(served.name):
        yield from reading.entries(user_path(served.name))
        return
    try:
        for entry in entries_of(served, _SEQUENCES, options.timeout, options.seed):
            yield "The baseline's reply", json.loads(json.dumps(entry))
    except Finding as finding:  # no fault of the candidate
        raise NotRun(f"the baseline failed: {finding.reason}") from finding


def _along(engine: ServerEngine, record: Trace) -> dict[int, Scores]:
    """The server's scores while it decodes the record's tokens."""
    found: dict[int, Scores] = {}
    for _ in range(1 + _RESTARTS):
        if left := record.tokens[len(found) :]:
            [reply] = engine.generate([[*record.prompt, *record.tokens[: len(found)]]], Greedy(len(left)))
            found |= dict(enumerate(_until_they_part(reply, left), start=len(found)))
    return found


def _until_they_part(trace: Trace, tokens: Sequence[int]) -> list[Scores]:
    at = exact.first_difference(trace.tokens, tuple(tokens))
    return scores_of(trace)[: None if at is None else at + 1]


def _shared(one: Trace, other: Trace) -> Iterator[tuple[Scores, Scores]]:
    return zip(_until_they_part(one, other.tokens), scores_of(other), strict=False)


def _conclude(
    judge: Judge, engine: ServerEngine, against: Against, errors: Floats, own: Floats, what: str, between: str
) -> None:
    evidence = judge.evidence
    if len(errors) < MIN_POSITIONS:
        raise NotRun(f"only {len(errors)} positions could be compared")
    evidence.record(Aspect.SCORES, against, len(errors))
    evidence.saw(typical := variation.measure(errors, own, engine.precision, what))
    if typical.exceeded:
        finding = Finding("scores", typical)
        finding.tags.add(tags.POOLED)
        finding.hint = f"To see which side is right, and why, {judge.subject.candidate.lacks_reference}."
        raise finding
    sizes = f"{what} by {errors.mean():.2g} on average and {errors.max():.2g} at most"
    varies = f"{own.mean():.2g} on average between {between}" if len(own) else "an amount that is not known"
    if not errors.any():
        evidence.summary = f"{len(errors):,} positions are the same bit for bit. A fault on both sides would not show."
    elif variation.is_within(errors, own):
        evidence.summary = (
            f"Over {len(errors):,} positions, {sizes}. The baseline itself varies by {varies}. "
            "A fault of that size, or one on both sides, would not show."
        )
    else:
        evidence.incomplete = (
            f"{sizes}, and the baseline itself varies by {varies}. "
            f"Only a reference tells whether that is rounding: {judge.subject.candidate.lacks_reference}"
        )
