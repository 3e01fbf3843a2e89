"""Requests to a server that name no setting, or only a temperature of 0."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from inferdiff.checks.chat import greedy
from inferdiff.checks.chat.turn import send
from inferdiff.checks.sampling import flags
from inferdiff.checks.sampling.draws import ROUNDS, ServerSource
from inferdiff.checks.sampling.settings import draws_of, listed, refuted, token_count
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.deferral import each
from inferdiff.core.errors import Finding, NoTime, NotRun
from inferdiff.core.sampler import CUTS, Drawn, Sampler
from inferdiff.core.words import plural
from inferdiff.judge.picks import Picks

GREEDY_LENGTH = 96
"""The replies are long, since a penalty shows only where the model would repeat a token."""
GREEDY_ROUNDS = 2


def greedy_by_default(source: ServerSource) -> None:
    """A request that names only a temperature of 0 gets no penalty but those of the model's files and the flags."""
    evidence = source.judge.evidence
    calls = [source.request(None, round_, GREEDY_LENGTH).changed(temperature=0) for round_ in range(GREEDY_ROUNDS)]
    each(lambda call: greedy.is_greedy(send(source.judge, call)), calls)
    if not evidence.positions:
        raise NotRun("the server lists no log-probabilities, or there is no model to tell its defaults")
    evidence.summary = f"At temperature 0, each of {evidence.positions} tokens is the best under the model's settings."


def sampled_by_default(source: ServerSource) -> None:
    """A request that names no setting gets those of the command's flags, and else those of the model's files."""
    evidence = source.judge.evidence
    sampler_flags = greedy.sampler_flags(source.judge)
    if not sampler_flags:
        _follows_the_stated_settings(source)
        return
    reasons = []
    for check in (lambda: flags.are_applied(source, sampler_flags), lambda: _follows_the_stated_settings(source)):
        try:
            check()
        except NoTime:
            raise
        except NotRun as reason:
            reasons.append(reason)
    if len(reasons) == 2:
        raise reasons[0]
    for skipped in reasons:
        evidence.note(f"One part of this check did not run: {str(skipped).rstrip('.')}.")


def _follows_the_stated_settings(source: ServerSource) -> None:
    """The tokens against the reference's scores. The settings that nothing states are the server's to choose."""
    stated = source.stated
    sequences = _without_settings(source)
    count = token_count(sequences)
    models_sampler = Sampler(**stated)
    all_picks = [Picks.of(sequences, models_sampler, rules, Sampler()) for rules in source.rules]
    sampler = replace(models_sampler, **source.reported_defaults)
    if source.reported_defaults and _follow_the_report(source, sequences, all_picks, sampler):
        _require_the_stated_values(source, sampler)
    else:
        sampler = _likeliest_sampler(source, sequences, all_picks, stated)
        if models_sampler.chosen().keys() & set(CUTS) and not all_picks[0].would_show(models_sampler):
            raise NotRun(f"{count} tokens would look the same without the model's {models_sampler}")
    evidence = source.judge.evidence
    evidence.record(Aspect.SAMPLER, Against.ORIGINAL, count)
    evidence.summary = (
        f"Without settings, {plural(count, 'token')} are best explained by {sampler}. "
        f"{_who_states(source).capitalize()} name {listed(stated) or 'none'}."
    )
    if others := [name for name in sampler.chosen() if name not in stated]:
        evidence.note(f"The server has its own default {' and '.join(others)}, which {_who_states(source)} leave open.")


def _without_settings(source: ServerSource) -> list[Drawn]:
    sequences = draws_of(source, None, range(ROUNDS))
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


def _require_the_stated_values(source: ServerSource, sampler: Sampler) -> None:
    stated = source.stated
    overridden = [name for name in stated if not math.isclose(getattr(sampler, name), stated[name], abs_tol=1e-4)]
    if overridden:
        is_of_a_flag = greedy.settings_of_the_flags(source.judge).keys() & set(overridden)
        who_has = "The launch command has" if is_of_a_flag else "The model's generation_config.json has"
        finding = Finding(
            "defaults",
            f"A request without settings gets {Sampler(**source.reported_defaults)}. "
            f"{who_has} {listed({name: stated[name] for name in overridden})}.",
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
    origin = _who_states(source) if greedy.sampler_flags(source.judge) else "generation_config.json"
    finding.reason = f"A request without settings should get those of {origin}. {finding.reason}"
    finding.kind = "defaults"
    raise finding


def _who_states(source: ServerSource) -> str:
    return "the flags and the model's files" if greedy.sampler_flags(source.judge) else "the model's files"
