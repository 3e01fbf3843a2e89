"""The same tokens on two paths of one server, which may differ by as much as its rounding does."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence

import numpy as np

from inferdiff.checks import blame
from inferdiff.checks.itself import floor
from inferdiff.checks.judge import Judge
from inferdiff.checks.traffic import at_most
from inferdiff.core import tags
from inferdiff.core.compared import MIN_POSITIONS, Against, Aspect
from inferdiff.core.errors import Breach, Finding, NoOutput
from inferdiff.core.listed_scores import Pairs, prefilled, scores_of, until_they_part
from inferdiff.core.measure import Measure
from inferdiff.core.serving import Reply, Server
from inferdiff.core.trace import Greedy
from inferdiff.inputs.corpus import sequences_for
from inferdiff.judge import calibration, exact, variation

_PROMPT = 16
_STEPS = 32
_FEWEST_SEQUENCES = 4
_MOST_SEQUENCES = 8
TRAFFIC_OF_DECODING = at_most(6 * _MOST_SEQUENCES, tokens=_PROMPT + _STEPS) + floor.TRAFFIC


def as_plain_requests(
    judge: Judge, server: Server, replies: Sequence[Reply], plain_replies: Sequence[Reply], condition: str
) -> None:
    """Each reply scores as the same request does alone, whole and cold. ``condition`` says how it was sent instead."""
    for reply, plain in zip(replies, plain_replies, strict=True):
        judge.evidence.paths[reply.path] = None
        for side in (reply, plain):
            if broken := exact.broken_rule(side) or contradiction(side):
                raise judge.finding("rule", broken, side)
        what = f"{condition.capitalize()}, the log-probabilities differ from those of a plain request"
        pairs = until_they_part(plain, reply)
        pairs += further_pairs(server, reply, pairs, floor.least_of(server))
        if wrong := _first_wrong(judge, server, pairs, what):
            finding = _finding(judge, wrong, reply, plain.tokens)
            blame.on_the_feature(finding, f"The fault shows {condition}. {_how_to_see_more(judge)}")
            raise finding


def further_pairs(server: Server, reply: Reply, pairs: Pairs, least_gap: float) -> Pairs:
    """More positions of a reply that soon left its plain request's tokens, if the few that they share look wrong.

    One position may be a tie between experts. So plain requests follow the reply's own tokens, until a median can tell.
    """
    further: Pairs = []
    if not (variation.gaps(pairs) > calibration.DOUBTFUL_VARIATION * least_gap).any():
        return further
    wanted = min(MIN_POSITIONS, len(reply.tokens))
    with contextlib.suppress(NoOutput):
        while (done := len(pairs) + len(further)) < wanted:
            [plain] = server.generate([[*reply.prompt, *reply.tokens[:done]]], Greedy(wanted - done))
            further += until_they_part(plain, reply, start=done)
    return further


def decoding_as_prefill(judge: Judge, server: Server) -> None:
    """Decoded tokens score as they do at the end of a prompt. A difference that leaves doubt gets more sequences."""
    inputs = judge.subject.inputs
    sequences = sequences_for(judge.subject.text, inputs.vocabulary, min(_PROMPT, inputs.longest // 2), inputs.seed)
    settings = Greedy(min(_STEPS, inputs.longest // 2))
    what = "The log-probabilities of decoding differ from those of the same tokens as a prompt"
    replies: list[Reply] = []
    by_position: list[tuple[int, Pairs]] = []
    pairs: Pairs = []
    for count in (_FEWEST_SEQUENCES, _MOST_SEQUENCES - _FEWEST_SEQUENCES):
        # All decoding comes first: a server that cannot start cold would else read a prompt from decoding's cache.
        decoded = _answered(server, list(itertools.islice(sequences, count)), settings)
        for reply in decoded:
            scores = scores_of(reply)
            as_a_prompt = prefilled(server, reply.prompt, reply.tokens)
            by_position += [(position, [(row, scores[position])]) for position, row in as_a_prompt.items()]
        replies += decoded
        pairs = [pair for _, [pair] in sorted(by_position, key=lambda entry: entry[0])]
        least = variation.own_measures(pairs, floor.least_of(server), what)
        if len(pairs) >= MIN_POSITIONS and not any(measure.exceeded for measure in least):
            break
    judge.evidence.cases = len(replies)
    if wrong := _first_wrong(judge, server, pairs, what):
        finding = Finding("scores", wrong)
        finding.tags.add(tags.POOLED)
        finding.hint = f"The fault shows in single requests, in prefill or in decoding. {_how_to_see_more(judge)}"
        raise finding


def contradiction(reply: Reply) -> Breach | None:
    """How a greedy reply contradicts its own scores, if it does."""
    assert reply.logprobs is not None
    if not np.isfinite(reply.logprobs).all():
        return Breach("not-finite", "The log-probabilities are not finite.")
    for at in range(len(reply.tokens)):
        if reply.top is not None and at not in reply.asked_apart and reply.logprobs[at] < reply.top[1][at, 0]:
            best = reply.top[0][at, 0]
            sentence = (
                f"At token {at + 1}, greedy decoding chose id {reply.tokens[at]}, but its scores prefer id {best}."
            )
            return Breach("not-greedy", sentence)
    return None


def _answered(server: Server, prompts: Sequence[Sequence[int]], settings: Greedy) -> list[Reply]:
    """The replies to those prompts that get any output."""
    replies = []
    for prompt in prompts:
        with contextlib.suppress(NoOutput):
            replies += server.generate([prompt], settings)
    return replies


def _first_wrong(judge: Judge, server: Server, pairs: Pairs, what: str) -> Measure | None:
    """Record the comparison, and return the first measure that is beyond its limit."""
    if not pairs:
        return None
    measures = floor.measures(judge, server, pairs, what)
    judge.evidence.record(Aspect.SCORES, Against.ITSELF, len(pairs))
    judge.evidence.measured(measures)
    return next((measure for measure in measures if measure.exceeded), None)


def _finding(judge: Judge, wrong: Measure, reply: Reply, expected: Sequence[int]) -> Finding:
    finding = judge.finding("scores", wrong, reply, expected)
    finding.origin = None  # it takes two calls
    return finding


def _how_to_see_more(judge: Judge) -> str:
    return f"To see which side is right, and why, {judge.subject.candidate.lacks_reference}."
