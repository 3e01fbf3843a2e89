"""Tokens are picked as the request says and, where it says nothing, as the model's files say."""

from __future__ import annotations

import pytest

from inferdiff.checks.judge import Judge
from inferdiff.checks.sampling import flags, seeds, settings, unnamed
from inferdiff.checks.sampling.draws import LENGTH, MOST_ROUNDS, PROBES, ROUNDS, LocalSource, ServerSource, source_of
from inferdiff.checks.sampling.options import ALL_OPTIONS, MODES, OPTIONS, Mode
from inferdiff.checks.traffic import at_most
from inferdiff.inputs import draws
from inferdiff.plugin.declarations import costs, needs, one_dtype, sends, slow_path
from inferdiff.runner.cases import cases, run_cases

pytestmark = [needs("sampling"), one_dtype()]
Prompts = list[list[int]]


@pytest.mark.parametrize("setting", settings.CASES)
@costs(2, rank=240)
@sends(lambda size: at_most(MOST_ROUNDS + PROBES + 1, tokens=size.chat + LENGTH))
def test_tokens_follow_the_setting(judge: Judge, setting: str) -> None:
    """Equal in distribution: no sampled token is outside the allowed set, and all come as often as they should."""
    run_cases(judge, settings.SamplerCases(source_of(judge), setting))


@needs("processors")
@costs(15, rank=910)
@slow_path("long", "this profile has no time for long sequences", "--check or --profile nightly runs them")
def test_drafts_keep_the_distribution(judge: Judge) -> None:
    """Equal in distribution: speculative sampling gives the tokens of the model, not those of its assistant."""
    run_cases(judge, settings.SamplerCases(LocalSource(judge, drafts=True), "top_p"))


@sends(lambda size: at_most(7 + PROBES, tokens=size.chat + LENGTH))
@cases()
def test_seed_decides_the_reply(judge: Judge) -> None:
    """Exact: one seed gives one reply, and other seeds give others."""
    seeds.seeds_decide(source_of(judge))


@sends(lambda size: at_most(2 + PROBES, tokens=size.chat + LENGTH))
@cases()
def test_choices_are_independent(judge: Judge) -> None:
    """Exact: a request for several choices gets as many, and not copies of one."""
    seeds.choices_are_independent(source_of(judge))


@needs("chat")
@sends(lambda size: at_most(unnamed.GREEDY_ROUNDS, tokens=size.chat + unnamed.GREEDY_LENGTH))
@cases()
def test_temperature_zero_is_greedy(judge: Judge) -> None:
    """Exact: at temperature 0 a server picks its best token, under no penalty but the model's or a flag's."""
    unnamed.greedy_by_default(ServerSource(judge))


@needs("chat")
@sends(lambda size: at_most(ROUNDS + PROBES, tokens=size.chat + LENGTH))
@sends(lambda size: at_most(flags.MOST_REQUESTS if size.has_a_command else 0, tokens=size.chat + LENGTH))
@cases()
def test_defaults_are_the_models(judge: Judge) -> None:
    """Equal in distribution: a request without settings gets those of the flags and the model's files."""
    unnamed.sampled_by_default(ServerSource(judge))


@needs("processors")
@pytest.mark.parametrize("mode", MODES)
@costs(2, rank=260)
@cases(prompts=draws.batches(2), option=draws.last_if_lean(draws.choices(*OPTIONS, fixed=[*OPTIONS, ALL_OPTIONS])))
def test_options_are_applied(judge: Judge, mode: str, prompts: Prompts, option: str) -> None:
    """Exact: penalties, bans, a bias and minimum and maximum lengths change the scores as they are defined to."""
    Mode(judge, mode, prompts).option_is_applied(option)


@needs("processors")
@pytest.mark.parametrize("mode", MODES)
@cases(prompts=draws.batches(2))
def test_own_settings_are_applied(judge: Judge, mode: str, prompts: Prompts) -> None:
    """Exact: so do those of the checkpoint's generation_config.json, in a call that names none."""
    Mode(judge, mode, prompts).own_settings_are_applied()


@needs("processors")
@pytest.mark.parametrize("mode", MODES)
@cases(prompts=draws.batches(2))
def test_stop_strings_end_the_output(judge: Judge, mode: str, prompts: Prompts) -> None:
    """Exact: generation ends with the token that completes a stop string."""
    Mode(judge, mode, prompts).stops_at_a_string()
