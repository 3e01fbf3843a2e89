"""A server against another, against recorded scores or against itself, where there is no model to compute a floor."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from inferdiff.checks.judge import Judge
from inferdiff.core import tags
from inferdiff.core.compared import MIN_POSITIONS, Against, Aspect
from inferdiff.core.errors import Finding, NotRun, UsageError
from inferdiff.core.listed_scores import Baseline, Scores, prefilled, scores_of
from inferdiff.core.serving import Server
from inferdiff.core.trace import Greedy, Precision, Trace
from inferdiff.inputs.corpus import sequences_for
from inferdiff.judge import exact, variation

Pairs = list[tuple[Scores, Scores]]
"""For each position that was compared, the scores of both sides."""

_SEQUENCES = 16
_STEPS = 32
_RESTARTS = 3
"""How often a candidate is led back to the baseline's tokens, after it has chosen another."""


def as_the_baseline(judge: Judge, server: Server, baseline: Baseline) -> None:
    """The server differs from the baseline by no more than the baseline's prefill does from its own decoding."""
    baseline_size = baseline.vocabulary()
    size = server.info.stated_vocabulary
    if size and baseline_size not in (None, size):
        raise UsageError(f"The two serve different models: {baseline_size:,} tokens against {size:,}.")
    pairs: Pairs = []
    own_variation: Pairs = []
    for sequence in baseline.sequences(_SEQUENCES):
        expected = dict(enumerate(scores_of(sequence.decoded)))
        actual = _scores_along(server, sequence.decoded)
        pairs += [(expected[at], actual[at]) for at in expected.keys() & actual.keys()]
        own_variation += [(expected[at], row) for at, row in sequence.prefilled.items() if at in expected and row]
        judge.evidence.cases += 1
    _conclude(
        judge,
        server.info.precision,
        Against.BASELINE,
        pairs,
        own_variation,
        what="the log-probabilities differ from the baseline's",
        between="its prefill and its decoding",
    )


def decoding_as_prefill(judge: Judge, server: Server) -> None:
    """Decoding differs from prefill by no more than a request under load does from the same one alone."""
    inputs = judge.subject.inputs
    length = min(2 * _STEPS, inputs.longest // 2)
    sequences = sequences_for(judge.subject.text, inputs.vocabulary, length, inputs.seed)
    prompts = list(itertools.islice(sequences, _SEQUENCES // 2))
    settings = Greedy(min(_STEPS, inputs.longest // 2))
    replies = server.generate(prompts, settings)
    pairs: Pairs = []
    for reply in replies:
        decoded = scores_of(reply)
        pairs += [(decoded[at], row) for at, row in prefilled(server, reply.prompt, reply.tokens).items()]
    own_variation: Pairs = []
    try:
        for alone, under_load in zip(replies, server.crowd(prompts, settings), strict=True):
            own_variation += zip(_until_they_part(alone, under_load.tokens), scores_of(under_load), strict=False)
    except NotRun:
        pass  # it takes one request at a time
    judge.evidence.cases = len(prompts)
    _conclude(
        judge,
        server.info.precision,
        Against.ITSELF,
        pairs,
        own_variation,
        what="the log-probabilities of decoding differ from those of the same tokens as a prompt",
        between="requests alone and under load",
    )


def _scores_along(server: Server, record: Trace) -> dict[int, Scores]:
    """The server's scores while it decodes the record's tokens."""
    scores: list[Scores] = []
    for _ in range(1 + _RESTARTS):
        done = len(scores)
        if remaining := record.tokens[done:]:
            [reply] = server.generate([[*record.prompt, *record.tokens[:done]]], Greedy(len(remaining)))
            scores += _until_they_part(reply, remaining)
    return dict(enumerate(scores))


def _until_they_part(trace: Trace, tokens: Sequence[int]) -> list[Scores]:
    """The trace's scores, up to and including the first position at which it has another token."""
    at = exact.first_difference(trace.tokens, tuple(tokens))
    return scores_of(trace)[: None if at is None else at + 1]


def _conclude(
    judge: Judge, precision: Precision, against: Against, pairs: Pairs, own_variation: Pairs, *, what: str, between: str
) -> None:
    """For the messages, ``what`` says how the ``pairs`` differ, and ``between`` names the sides of the variation."""
    evidence = judge.evidence
    how_to_get_a_reference = judge.subject.candidate.lacks_reference
    errors = variation.gaps(pairs)
    own_errors = variation.gaps(own_variation)
    if len(errors) < MIN_POSITIONS:
        raise NotRun(f"only {len(errors)} positions could be compared")
    evidence.record(Aspect.SCORES, against, len(errors))
    typical = variation.measure(errors, own_errors, precision, what)
    evidence.saw(typical)
    if typical.exceeded:
        finding = Finding("scores", typical)
        finding.tags.add(tags.POOLED)
        finding.hint = f"To see which side is right, and why, {how_to_get_a_reference}."
        raise finding
    sizes = f"{what} by {errors.mean():.2g} on average and {errors.max():.2g} at most"
    varies = "an amount that is not known"
    if len(own_errors):
        varies = f"{own_errors.mean():.2g} on average between {between}"
    if not errors.any():
        evidence.summary = f"{len(errors):,} positions are the same bit for bit. A fault on both sides would not show."
    elif variation.is_within(errors, own_errors):
        evidence.summary = (
            f"Over {len(errors):,} positions, {sizes}. The baseline itself varies by {varies}. "
            "A fault of that size, or one on both sides, would not show."
        )
    else:
        evidence.incomplete = (
            f"{sizes}, and the baseline itself varies by {varies}. "
            f"Only a reference tells whether that is rounding: {how_to_get_a_reference}"
        )
