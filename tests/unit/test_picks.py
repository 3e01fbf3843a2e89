"""The judge of sampled tokens, on a sampler that is written out here step by step."""

import math
from dataclasses import replace

import numpy as np
import pytest

from inferdiff.core.sampler import CUTS, Drawn, Rules, Sampler
from inferdiff.judge.picks import Picks


def sampled(sampler, seed, rules=None, positions=128, noise=0.0):
    """``noise`` is how far the judge's logits are from those that were sampled from."""
    chance = np.random.default_rng(seed)
    logits, tokens = 2.5 * chance.standard_normal((positions, 400)), []
    for row in logits:
        ids = np.argsort(-row)
        weights = np.exp(row[ids] - row.max())
        for step in (rules or Rules()).order:
            weights = weights ** (1 / sampler.temperature if step == "temperature" else 1)
            shares = weights / weights.sum()
            kept = {
                "top_k": np.arange(len(weights)) < (sampler.top_k or len(weights)),
                "top_p": shares.cumsum() - shares < sampler.top_p,
                "min_p": weights >= sampler.min_p * weights[0],
            }
            weights = weights * kept.get(step, 1)
        tokens.append(int(chance.choice(ids, p=weights / weights.sum())))
    seen = logits + chance.uniform(-noise, noise, logits.shape)
    return [Drawn((1,), tuple(tokens), seen, slack=noise, noise=noise / 4)]


SAMPLERS = [Sampler(), Sampler(0.6), Sampler(1.4, top_k=3), Sampler(0.55, top_p=0.75), Sampler(1.2, 40, 0.97, 0.001)]


@pytest.mark.parametrize("noise", [0.0, 0.2])
@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
def test_a_right_sampler_is_never_doubted_much(sampler, noise):
    """The ratio passes 1 / rate in at most that share of all tests."""
    tests = [Picks.of(sampled(sampler, seed, positions=48, noise=noise), sampler, Rules()) for seed in range(30)]
    assert not any(each.outside(sampler).size for each in tests)
    assert sum(each.doubt(sampler) > math.log(10) for each in tests) <= 3


@pytest.mark.parametrize(
    ("asked", "real"),
    [
        (Sampler(0.6), Sampler()),
        (Sampler(), Sampler(0.6)),
        (Sampler(), Sampler(top_p=0.8)),
        (Sampler(top_k=3), Sampler(top_k=4)),
        (Sampler(top_k=3), Sampler(top_k=2)),
        (Sampler(min_p=0.2), Sampler(min_p=0.1)),
    ],
    ids=str,
)
def test_a_wrong_one_is_refuted(asked, real):
    assert not Picks.of(sampled(real, 0), asked, Rules()).follow(asked)


def test_the_order_of_the_steps_counts():
    sampler, last = Sampler(0.55, top_p=0.75), Rules((*CUTS[1:], CUTS[0]))
    drawn = sampled(sampler, 0, last)
    assert [Picks.of(drawn, sampler, rules).follow(sampler) for rules in (last, Rules())] == [True, False]


def test_usual_settings_are_named():
    real = Sampler(0.7, top_p=0.8)
    assert Picks.of(sampled(real, 0, positions=256), Sampler(), Rules()).likeliest(Sampler(), CUTS) == real


def test_a_setting_that_changes_nothing_here_would_not_show():
    for asked, shows in ((Sampler(top_k=3), True), (Sampler(top_k=390), False)):
        assert Picks.of(sampled(asked, 0), asked, Rules(), replace(asked, top_k=0)).would_show(asked) == shows


@pytest.mark.parametrize("penalty", [1.0, 1.5, 0.7])
def test_the_bounds_of_an_engines_own_scores_hold_those_that_are_worked_out_in_full(penalty):
    sampler = Sampler(repetition_penalty=penalty, suppress_tokens=(5,))
    [drawn] = sampled(Sampler(), 0)
    short, full = (Picks.of([replace(drawn, slack=slack)], sampler, Rules()) for slack in (0.0, 1e-12))
    for ours, theirs in ((short.levels, full.levels), (short.chosen, full.chosen)):
        rounded = np.isclose(ours, theirs, atol=1e-5, rtol=1e-6)  # A suppressed token's level is a large float32.
        assert ((ours[0] <= theirs[0]) | rounded[0]).all()
        assert ((ours[2] >= theirs[2]) | rounded[2]).all()
        np.testing.assert_allclose(ours, theirs, atol=1e-3)
