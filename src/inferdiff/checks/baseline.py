"""A server against another or against recorded scores, where there is no model to compute a floor."""

from __future__ import annotations

from inferdiff.checks.judge import Judge
from inferdiff.core import tags
from inferdiff.core.compared import MIN_POSITIONS, Against, Aspect
from inferdiff.core.errors import Finding, NotRun, UsageError
from inferdiff.core.listed_scores import Baseline, Pairs, Scores, scores_of, until_they_part
from inferdiff.core.serving import Server
from inferdiff.core.trace import Greedy, Precision, Trace
from inferdiff.judge import variation

_SEQUENCES = 16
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
    _conclude(judge, server.info.precision, pairs, own_variation)


def _scores_along(server: Server, record: Trace) -> dict[int, Scores]:
    """The server's scores while it decodes the record's tokens."""
    scores: list[Scores] = []
    for _ in range(1 + _RESTARTS):
        done = len(scores)
        if remaining := record.tokens[done:]:
            [reply] = server.generate([[*record.prompt, *record.tokens[:done]]], Greedy(len(remaining)))
            scores += [row for row, _ in until_they_part(reply, record, start=done)]
    return dict(enumerate(scores))


def _conclude(judge: Judge, precision: Precision, pairs: Pairs, own_variation: Pairs) -> None:
    what = "the log-probabilities differ from the baseline's"
    evidence = judge.evidence
    how_to_get_a_reference = judge.subject.candidate.lacks_reference
    errors = variation.gaps(pairs)
    own_errors = variation.gaps(own_variation)
    if len(errors) < MIN_POSITIONS:
        raise NotRun(f"only {len(errors)} positions could be compared")
    evidence.record(Aspect.SCORES, Against.BASELINE, len(errors))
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
        varies = f"{own_errors.mean():.2g} on average between its prefill and its decoding"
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
