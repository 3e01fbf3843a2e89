"""Requests to a server that name no setting, or only a temperature of 0."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from inferdiff.checks.chat import greedy
from inferdiff.checks.chat.turn import send
from inferdiff.checks.sampling.draws import ROUNDS, ServerSource
from inferdiff.checks.sampling.settings import refuted, seed_of, token_count
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NoOutput, NotRun
from inferdiff.core.sampler import CUTS, Drawn, Sampler
from inferdiff.core.words import plural
from inferdiff.judge.picks import Picks

GREEDY_LENGTH = 96
"""The replies are long, since a penalty shows only where the model would repeat a token."""
GREEDY_ROUNDS = 2


def greedy_by_default(source: ServerSource) -> None:
    """A request that names only a temperature of 0 gets no penalty but those of the model's files."""
    evidence = source.judge.evidence
    for round_ in range(GREEDY_ROUNDS):
        call = source.request(None, round_, GREEDY_LENGTH).changed(temperature=0)
        greedy.is_greedy(send(source.judge, call))
    if not evidence.positions:
        raise NotRun("the server lists no log-probabilities, or there is no model to tell its defaults")
    evidence.summary = f"At temperature 0, each of {evidence.positions} tokens is the best under the model's settings."


def sampled_by_default(source: ServerSource) -> None:
    """A request that names no setting gets those of the model's files. Those that they leave open are the server's."""
    stated = source.stated
    sequences = _without_settings(source)
    count = token_count(sequences)
    models_sampler = Sampler(**stated)
    all_picks = [Picks.of(sequences, models_sampler, rules, Sampler()) for rules in source.rules]
    sampler = replace(models_sampler, **source.reported_defaults)
    if source.reported_defaults and _follow_the_report(source, sequences, all_picks, sampler):
        _require_the_stated_values(sampler, stated, source.reported_defaults)
    else:
        sampler = _likeliest_sampler(source, sequences, all_picks, stated)
        if models_sampler.chosen().keys() & set(CUTS) and not all_picks[0].would_show(models_sampler):
            raise NotRun(f"{count} tokens would look the same without the model's {models_sampler}")
    evidence = source.judge.evidence
    evidence.record(Aspect.SAMPLER, Against.ORIGINAL, count)
    evidence.summary = (
        f"Without settings, {plural(count, 'token')} are best explained by {sampler}. "
        f"The model's files name {_listed(stated) or 'none'}."
    )
    if others := [name for name in sampler.chosen() if name not in stated]:
        evidence.note(f"The server has its own default {' and '.join(others)}, which the model's files leave open.")


def _without_settings(source: ServerSource) -> list[Drawn]:
    sequences = []
    for round_ in range(ROUNDS):
        with contextlib.suppress(NoOutput):
            sequences += source.draw(None, round_, seed_of(source, round_))
    if not sequences:
        raise NotRun("the replies end at once, or start with a part of a character")
    return sequences


def _follow_the_report(
    source: ServerSource, sequences: Sequence[Drawn], all_picks: Sequence[Picks], reported: Sampler
) -> bool:
    """Whether the tokens follow the defaults that the server reports, with the model's penalties or without them."""
    if any(picks.follow(reported) for picks in all_picks):
        return True
    return any(Picks.of(sequences, Sampler(), rules).follow(reported) for rules in source.rules)


def _require_the_stated_values(sampler: Sampler, stated: Mapping[str, Any], reported: Mapping[str, Any]) -> None:
    if overridden := {name: value for name, value in stated.items() if getattr(sampler, name) != value}:
        finding = Finding(
            "defaults",
            f"A request without settings gets {Sampler(**reported)}. "
            f"The model's generation_config.json has {_listed(overridden)}.",
        )
        finding.hint = "Start the server with the model's settings, or name them in each request."
        raise finding


def _likeliest_sampler(
    source: ServerSource, sequences: Sequence[Drawn], all_picks: Sequence[Picks], stated: Mapping[str, Any]
) -> Sampler:
    """The model's settings, with the usual values for the others that explain the tokens best. Raises if none do."""
    models_sampler = Sampler(**stated)
    left_open = [name for name in CUTS if name not in stated]
    for picks in all_picks:
        if sampler := picks.likeliest(models_sampler, left_open):
            return sampler
    if not stated.keys() & set(CUTS):
        raise NotRun("the model's files name no sampling settings, and no usual ones explain the server's tokens")
    finding = refuted(source, sequences, models_sampler, all_picks[0])
    finding.reason = f"A request without settings should get those of generation_config.json. {finding.reason}"
    finding.kind = "defaults"
    raise finding


def _listed(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())
