"""The limits between a command's scores and its plain run's, on drawn errors."""

import math

import numpy as np
import pytest

from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.trace import Precision
from inferdiff.judge import plain_run

FLOOR = 0.08
QUANTIZED = Precision("float32", "int8", "float16")


def errors(seed, size, positions=64):
    """As uneven as a real server's: the largest of a hundred is about four times the typical one."""
    return size * np.random.RandomState(seed).lognormal(0, 0.6, positions)


def noise(seed=0, outliers=0):
    floor = errors(seed, FLOOR, 384)
    floor[:outliers] = 1.5
    return plain_run.noise_of(floor, floor[-64:], QUANTIZED, is_dense=False)


def exceeded(sequence, its_noise, sought=None):
    return [measure.kind for measure in plain_run.measures([sequence], its_noise, "Here", sought) if measure.exceeded]


def test_another_draw_of_the_same_rounding_is_never_a_finding():
    assert not any(exceeded(errors(1000 + seed, 1.3 * FLOOR), noise(seed)) for seed in range(40))


def test_three_times_the_floor_at_most_positions_is_a_finding():
    assert all(plain_run.TYPICAL in exceeded(errors(1000 + seed, 3.2 * FLOOR), noise(seed)) for seed in range(20))


def test_a_few_wrong_positions_are_a_finding_unless_the_floor_has_such_ones_too():
    sequence = errors(1, FLOOR)
    sequence[:6] = 1.5
    assert exceeded(sequence, noise()) == [plain_run.SEVERAL]
    assert exceeded(sequence, noise(outliers=12)) == []


@pytest.mark.parametrize("size", [8.0, math.inf])
def test_one_grossly_wrong_position_is_a_finding(size):
    sequence = errors(1, FLOOR)
    sequence[7] = size
    assert exceeded(sequence, noise()) == [plain_run.SINGLE]


def test_a_fault_of_the_reordered_run_on_one_path_hides_no_fault_there():
    poisoned = plain_run.noise_of(errors(0, FLOOR, 256), errors(1, 20 * FLOOR), QUANTIZED, is_dense=False)
    assert plain_run.TYPICAL in exceeded(errors(2, 6 * FLOOR), poisoned)


@pytest.mark.parametrize(("is_dense", "kinds"), [(True, [plain_run.SEVERAL]), (False, [])])
def test_only_experts_explain_a_few_positions_far_above_a_low_floor(is_dense, kinds):
    low = plain_run.noise_of(errors(0, 0.004, 256), errors(1, 0.004), QUANTIZED, is_dense=is_dense)
    sequence = errors(2, 0.004)
    sequence[:6] = 0.15
    assert exceeded(sequence, low) == kinds


def test_a_fault_near_its_limit_is_found_again_under_other_flags():
    [found, *_] = plain_run.measures([errors(1, 2.7 * FLOOR)], noise(), "Here")
    weaker = errors(2, 1.9 * FLOOR)
    assert found.exceeded
    assert (exceeded(weaker, noise()), exceeded(weaker, noise(), found)) == ([], [plain_run.TYPICAL])
    assert exceeded(errors(3, FLOOR), noise(), found) == []


def test_one_position_can_show_a_fault_again_but_clears_no_command():
    def judged(error):
        return plain_run.first_exceeded(plain_run.measures([np.array([error])], noise(), "Here"), positions=1)

    assert judged(8.0).exceeded
    with pytest.raises(NotRun, match="only 1 position"):
        judged(FLOOR)


def test_an_8_bit_cache_is_ruinous_if_text_is_clearly_less_likely_under_it():
    scatter = np.random.RandomState(0).normal(0, 0.5, (12, 32))
    plain_run.require_a_like_perplexity(list(scatter + 0.02), is_sought=False)
    with pytest.raises(Finding, match="times the perplexity"):
        plain_run.require_a_like_perplexity(list(scatter + 0.25), is_sought=False)


def test_a_reordering_that_changes_no_bit_measures_no_floor():
    assumed = plain_run.noise_of(np.zeros(100), np.zeros(10), QUANTIZED, is_dense=True)
    assert not assumed.is_measured
    assert exceeded(errors(1, 0.15), assumed) == []
    assert exceeded(errors(1, 1.0), assumed)


def test_the_listed_kl_is_a_lower_bound_that_sees_a_list_with_no_token_in_common():
    random = np.random.RandomState(0)
    for noise_size in (0.0, 0.1, 1.0, 10.0):
        logits = 3 * random.randn(200)
        p, q = (values - np.logaddexp.reduce(values) for values in (logits, logits + noise_size * random.randn(200)))
        listed = [{int(token): float(scores[token]) for token in np.argsort(-scores)[:5]} for scores in (p, q)]
        true = np.exp(p) @ (p - q)
        assert true / 10 - 1e-9 <= plain_run.listed_kl(*listed) <= true + 1e-9
