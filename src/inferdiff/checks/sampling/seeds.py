"""What is exact about sampling: a seed decides the reply, and several choices are drawn apart."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from inferdiff.checks.sampling.draws import Source
from inferdiff.checks.sampling.settings import seed_of
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.sampler import Sampler
from inferdiff.core.trace import Tokens
from inferdiff.judge import calibration
from inferdiff.judge.picks import Picks

_PLAIN_SAMPLING = {"temperature": 1.0}
_CHOICES = 3


def seeds_decide(source: Source) -> None:
    """A tie can fall otherwise under load or from a cache. So if two replies differ, three of four must agree."""
    replies = [_reply(source, 0) for _ in range(2)]
    if replies[0] != replies[1]:
        replies += [_reply(source, 0) for _ in range(2)]
    counts = Counter(replies)
    [(usual, count)] = counts.most_common(1)
    source.judge.evidence.record(Aspect.REPLIES, Against.ITSELF, len(replies))
    if count < len(replies) - 1:
        if reason := source.why_seeds_are_ignored():
            raise NotRun(reason)
        if count == 1:
            reason = f"Four requests with one seed get four replies, such as {replies[0]!r} and {replies[1]!r}."
            raise Finding("seed", reason)
        raise NotRun(f"four requests with one seed get {len(counts)} replies, which rounding under load could explain")
    if all(_reply(source, round_) == usual for round_ in (1, 2)):
        _require_an_unsure_model(source)
        raise Finding("seed", f"Three seeds all get the reply {usual!r}, which the model is unlikely to repeat.")
    source.judge.evidence.summary = "One seed gives one reply, and other seeds give others."


def choices_are_independent(source: Source) -> None:
    outputs = source.outputs(_PLAIN_SAMPLING, seed_of(source, 0), _CHOICES)
    if len(outputs) != _CHOICES:
        raise Finding("choices", f"A request for {_CHOICES} choices gets {len(outputs)}, and no error.")
    if len(set(outputs)) == 1:
        _require_an_unsure_model(source)
        raise Finding("choices", f"All {_CHOICES} choices are {outputs[0]!r}, which the model is unlikely to repeat.")
    source.judge.evidence.record(Aspect.REPLIES, Against.REQUEST, _CHOICES)
    source.judge.evidence.summary = f"A request for {_CHOICES} choices gets {_CHOICES} that differ."


def _reply(source: Source, round_: int) -> Tokens | str:
    """The output under this round's seed."""
    return source.outputs(_PLAIN_SAMPLING, seed_of(source, round_))[0]


def _require_an_unsure_model(source: Source) -> None:
    """Raises ``NotRun`` unless a right sampler would give one reply three times as rarely as any false alarm comes."""
    drawn = source.draw(_PLAIN_SAMPLING, 0, seed_of(source, 0))[0]
    head = replace(drawn, tokens=drawn.tokens[:16], logits=drawn.logits[:16], slack=0.0)
    if -2 * Picks.of([head], Sampler(), source.rules[0]).likelihood(Sampler()) < calibration.DOUBT:
        raise NotRun("the model is so sure of its reply that any seed would give it")
