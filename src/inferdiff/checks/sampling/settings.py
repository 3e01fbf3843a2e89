"""Sampled tokens against the settings of their request."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from inferdiff.checks.case_space import Attempt, Case, CaseSpace
from inferdiff.checks.sampling.draws import Named, Source
from inferdiff.core.budget import Budget, OutOfTime
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.deferral import each
from inferdiff.core.errors import Finding, NoOutput, NotApplicable, NotRun, Postponed
from inferdiff.core.sampler import PENALTIES, Drawn, Sampler
from inferdiff.core.trace import Ints
from inferdiff.core.words import plural
from inferdiff.judge import sampler_causes
from inferdiff.judge.picks import Picks

_FEW = {"top_k": 4}
"""With a handful of tokens allowed, a wrong penalty or bias soon lets another in."""
CASES: Mapping[str, Named] = {
    "temperature": {"temperature": 0.6},
    "top_k": {"top_k": 3, "temperature": 1.4},
    "top_p": {"top_p": 0.75, "temperature": 0.55},
    "min_p": {"min_p": 0.25, "temperature": 0.7},
    "repetition_penalty": {"repetition_penalty": 1.5, **_FEW},
    "presence_penalty": {"presence_penalty": 2.0, **_FEW},
    "frequency_penalty": {"frequency_penalty": 1.5, **_FEW},
    "logit_bias": {"logit_bias": None, **_FEW},
}
"""The request that tests each setting. The bias is made of tokens that the model likes."""
_USUAL_ROUNDS = 4
_ENOUGH = 96
"""The tokens that are drawn before any are judged, if the rounds give so many."""


class SamplerCases(CaseSpace):
    """A case is the settings of a request. It gets more tokens until ignoring the setting under test would show."""

    def __init__(self, source: Source, setting: str) -> None:
        if setting not in source.settings:
            raise NotApplicable(f"this engine is not known to take {setting}")
        self._source = source
        self._setting = setting

    def fixed(self) -> list[Case]:
        named = dict(CASES[self._setting])
        if "top_k" in named and "top_k" not in self._source.settings:
            del named["top_k"]
            named["top_p"] = 0.6
        return [{"sampler": named}]

    def takes(self, case: Case) -> bool:
        named = case.get("sampler")
        return case.keys() == {"sampler"} and isinstance(named, dict) and named.keys() <= set(self._source.settings)

    def run(self, case: Case) -> None:
        source = self._source
        named = dict(case["sampler"])
        if "logit_bias" in named:
            named["logit_bias"] = self._bias(_without(named, "logit_bias"))
        beyond_the_api = {name: value for name, value in source.stated.items() if name not in source.settings}
        sampler = Sampler(**beyond_the_api | named)
        without_the_setting = replace(sampler, **{self._setting: getattr(Sampler, self._setting)})
        sequences: list[Drawn] = []
        for round_ in range(source.rounds):
            try:
                sequences += draws_of(source, named, [round_])
            except Postponed:
                self._ask_ahead(named, round_)
                raise
            count = token_count(sequences)
            if count < _ENOUGH and round_ < source.rounds - 1:
                continue
            try:
                picks = follows(source, sequences, sampler, without_the_setting)
            except Finding:
                if named.keys() & set(PENALTIES):  # it takes more tokens to tell a short window from no penalty
                    with contextlib.suppress(NotRun):
                        sequences += draws_of(source, named, range(round_ + 1, source.rounds))
                    follows(source, sequences, sampler)
                raise
            if picks.would_show(sampler) or self._setting not in named:
                break
        else:
            raise NotRun(f"on this model, {count} tokens would look the same without {self._setting}")
        summary = f"{plural(count, 'token')} follow {sampler}. Without {self._setting} they would not."
        source.judge.evidence.summary = summary

    def _ask_ahead(self, named: Named, last_round: int) -> None:
        """Draw the likely further rounds, so that they need no sweep of their own. A recording gets all."""
        source = self._source
        if not source.judge.subject.deferral.is_recording:
            draws_of(source, named, range(last_round + 1, source.rounds if last_round else _USUAL_ROUNDS))
            return
        with contextlib.suppress(Finding):  # it is on the tape, for the run that gets so far
            draws_of(source, named, range(last_round + 1, source.rounds))

    def shrink(self, finding: Finding, attempt: Attempt, budget: Budget) -> Finding | None:
        """Drops each setting that the fault does not need. It takes several calls to show, so no single one shrinks."""
        named = (finding.input or {})["sampler"]
        with contextlib.suppress(OutOfTime):
            for name in reversed(list(named)):
                fewer = _without(named, name)
                if smaller := attempt({"sampler": fewer}):
                    finding = smaller
                    named = fewer
        return finding

    def _bias(self, named: Named) -> tuple[tuple[int, float], ...]:
        """A bias against the tokens that are often allowed, and for those that are often just left out."""
        best_eight = self._source.likeliest(named, 8)
        often_allowed = _most_frequent(best_eight[:, :4], 6)
        often_left_out = [token for token in _most_frequent(best_eight[:, 4:], 12) if token not in often_allowed]
        bias = dict.fromkeys(often_allowed, -3.0) | dict.fromkeys(often_left_out[:6], 2.0)
        return tuple(sorted(bias.items()))


def draws_of(source: Source, named: Named | None, rounds: Iterable[int]) -> list[Drawn]:
    """The sequences of these rounds. A round whose replies are empty gives none."""

    def draw(round_: int) -> list[Drawn]:
        with contextlib.suppress(NoOutput):
            return source.draw(named, round_, seed_of(source, round_))
        return []

    return [sequence for sequences in each(draw, rounds) for sequence in sequences]


def _without(named: Named, dropped: str) -> dict[str, Any]:
    return {name: value for name, value in named.items() if name != dropped}


def _most_frequent(tokens: Ints, count: int) -> list[int]:
    by_frequency: list[int] = np.argsort(-np.bincount(tokens.ravel()), kind="stable").tolist()
    return by_frequency[:count]


def listed(settings: Named) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def token_count(sequences: Iterable[Drawn]) -> int:
    return sum(len(sequence.tokens) for sequence in sequences)


def seed_of(source: Source, round_: int) -> int:
    """The seed for the requests of one round, which follows from the run's own."""
    return (source.judge.subject.options.seed * 101 + round_ + 1) % (1 << 31)


def follows(source: Source, sequences: Sequence[Drawn], sampler: Sampler, wrong: Sampler | None = None) -> Picks:
    """Raises a finding unless the tokens follow the sampler under one of the engine's rules."""
    if not sequences:
        raise NotRun("the replies end at once, or start with a part of a character")
    evidence = source.judge.evidence
    evidence.paths |= {sequence.path: None for sequence in sequences if sequence.path}
    # A later round has the tokens of the round before, and more.
    evidence.record(Aspect.SAMPLER, Against.REQUEST, token_count(sequences) - evidence.count(Aspect.SAMPLER))
    tried = []
    for rules in source.rules:
        picks = Picks.of(sequences, sampler, rules, wrong)
        if picks.follow(sampler):
            if rules.order[-1] == "temperature" and sampler.temperature != 1 and (sampler.top_p < 1 or sampler.min_p):
                evidence.note("As it documents, this engine applies the temperature last. transformers does so first.")
            return picks
        tried.append(picks)
    closest = min(tried, key=lambda picks: picks.outside(sampler).size)
    raise refuted(source, sequences, sampler, closest)


def refuted(source: Source, sequences: Sequence[Drawn], sampler: Sampler, picks: Picks) -> Finding:
    """The finding for tokens that do not follow the sampler."""
    tokens = [token for sequence in sequences for token in sequence.tokens]
    if outside := picks.outside(sampler).tolist():
        first = outside[0]
        finding = Finding(
            "sampler",
            f"Under {sampler}, {len(outside)} of {len(tokens)} tokens are outside the allowed set. The first is "
            f"{source.text_of(tokens[first])}, at rank {picks.rank(first):,} "
            f"where {picks.allowed(sampler, first):,} are allowed.",
        )
    else:
        log10_odds = picks.doubt(sampler) / np.log(10)
        finding = Finding(
            "distribution",
            f"Under {sampler}, {len(tokens)} tokens are not distributed as they should be. Another sampler makes "
            f"them 1e{log10_odds:.0f} times as likely, and chance gives 1e6 at most once in a million tests.",
        )
    finding.hint = sampler_causes.likeliest_cause(sequences, sampler, picks)
    finding.details["output"] = source.judge.subject.text.decode(sequences[0].tokens)
    # A server's sequences are put together by the check and have no origin: no single ``Chat`` shows such a fault.
    finding.origin = source.judge.subject.recorder.origin_of(sequences[0])
    return finding
