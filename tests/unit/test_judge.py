"""The judge's pure functions, on arrays and searches whose answers are known."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferdiff.core.trace import Beam, Greedy, Precision, Rescored, Trace
from inferdiff.judge import exact
from inferdiff.judge.floor import distance, log_softmax, measure_floor
from inferdiff.judge.rounding import measures
from inferdiff.judge.search import count_sequences, exhaustive_search, slow_search

FLOAT32, NOISE = Precision.plain("float32"), 1e-5


def noise(seed, size=NOISE):
    return size * np.random.default_rng(seed).standard_normal((16, 100))


TRUTH = noise(0, 2.0)


def exceeded(logits, truth=TRUTH, plain=None, tokens=None):
    tokens = tuple(logits.argmax(-1)) if tokens is None else tokens
    rescored = Rescored(truth, truth + noise(1) if plain is None else plain, FLOAT32, 20, np.zeros(16))
    trace = Trace((1,), tokens, Greedy(16), FLOAT32, logits=logits)
    return [measure.kind for measure in measures(trace, rescored, measure_floor(rescored)) if measure.exceeded]


def test_other_rounding_and_a_shift_of_whole_rows_pass():
    assert exceeded(TRUTH + noise(2) + 7.0) == []


def test_a_small_error_everywhere_shows_in_the_median():
    assert exceeded(TRUTH + noise(2, 25 * NOISE)) == ["logits/median"]


def test_a_large_error_in_one_place_shows_in_the_worst_position():
    logits = TRUTH + noise(2)
    logits[5] += noise(3, 100 * NOISE)[5]
    assert exceeded(logits) == ["logits/worst"]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_one_entry_that_is_not_finite_fails(value):
    logits = TRUTH.copy()
    logits[3, 3] = value
    assert "logits/worst" in exceeded(logits, tokens=tuple(TRUTH.argmax(-1)))


def test_tokens_that_the_model_itself_masks_are_left_out():
    truth = TRUTH.copy()
    truth[:, :10] = -np.inf
    with np.errstate(invalid="ignore"):
        assert exceeded(truth + noise(2), truth=truth) == []


def test_a_long_loop_may_repeat_one_rounding_error():
    truth = np.tile(TRUTH[:1], (64, 1))
    rescored = Rescored(truth, truth + noise(1, 0.02)[0], Precision.plain("bfloat16"), 64, np.zeros(64))
    floor, logprob = measure_floor(rescored), log_softmax(truth)[0, 0]

    def beam_is_wrong(error_at_each_step):
        trace = Trace((1,), (0,) * 64, Beam(64), rescored.precision, score=64 * (logprob + error_at_each_step))
        return next(measures(trace, rescored, floor)).exceeded

    assert not beam_is_wrong(2 * floor.token[0])
    assert beam_is_wrong(8 * floor.token[0])


def test_the_floor_is_never_zero():
    assert exceeded(TRUTH.astype(np.float32), plain=TRUTH) == []
    assert distance(TRUTH, TRUTH).max() == 0


@pytest.mark.parametrize(("gap", "expected"), [(NOISE, []), (100 * NOISE, ["choice"])])
def test_a_second_best_token_passes_only_if_tied(gap, expected):
    truth, tokens = TRUTH.copy(), list(TRUTH.argmax(-1))
    tokens[4] = (tokens[4] + 1) % 100
    truth[4, tokens[4]] = truth[4].max() - gap
    assert exceeded(truth, truth=truth, tokens=tuple(tokens)) == expected


@pytest.mark.parametrize(
    ("tokens", "broken"),
    [((4, 5, 6), None), ((4, 9), None), ((4, 9, 6), "went on after"), ((4, 5), "gave 2"), ((4, 5, 6, 7), "gave 4")],
)
def test_stopping_rules(tokens, broken):
    found = exact.broken_rule(Trace((1,), tokens, Greedy(3, end_tokens=(9,)), FLOAT32))
    assert found is None if broken is None else broken in str(found)


def test_a_greedy_token_must_be_the_best_of_the_engines_own_logits():
    trace = Trace((1,), (0,), Greedy(1), FLOAT32, logits=np.array([[1.0, 1.0001]]))
    assert "its own logits prefer id 1" in str(exact.broken_rule(trace))


def test_beams_must_be_distinct_and_in_order():
    def beams(*pairs):
        return [Trace((1,), (token,), Beam(1), FLOAT32, score=score) for token, score in pairs]

    assert exact.broken_ranking(beams((1, -1.0), (2, -2.0))) is None
    assert "not in order" in str(exact.broken_ranking(beams((1, -2.0), (2, -1.0))))
    assert "twice" in str(exact.broken_ranking(beams((1, -1.0), (1, -1.0))))
    assert "no beam" in str(exact.broken_ranking([]))


def random_model(seed):
    return lambda outputs: log_softmax(
        np.array([np.random.default_rng([seed, len(o), *o]).normal(size=4) for o in outputs])
    )


@given(seed=st.integers(0, 999), ends=st.integers(0, 2), penalty=st.sampled_from([-1.0, 0.0, 1.0, 2.0]))
def test_our_searches_agree_with_plain_enumeration(seed, ends, penalty):
    step, end_tokens = random_model(seed), tuple(range(ends))
    expected = {}
    for whole in itertools.product(range(4), repeat=3):
        tokens = whole[: next((at + 1 for at, token in enumerate(whole) if token in end_tokens), 3)]
        total = sum(step([tokens[:at]])[0, token] for at, token in enumerate(tokens))
        expected[tokens] = total / len(tokens) ** penalty
    width = count_sequences(4, ends, 3)
    settings = Beam(3, end_tokens, width=width, length_penalty=penalty, allowed=(0, 1, 2, 3))
    assert width == len(expected)
    for search in (slow_search, exhaustive_search):
        assert dict(search(step, settings, lambda length: length**penalty).beams) == pytest.approx(expected)


def test_the_slow_search_reports_the_tie_that_decided_it():
    def step(outputs):
        return np.log([[0.5, 0.25, 0.25 - 1e-9, 1e-9]] * len(outputs))

    assert slow_search(step, Beam(1, width=2), float).closest < 1e-8
    assert slow_search(step, Beam(1, width=1), float).closest == pytest.approx(np.log(2))
