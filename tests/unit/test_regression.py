"""The statistics of pooled evidence, on numbers alone."""

import numpy as np
import pytest

from inferdiff.judge.floor import log_softmax
from inferdiff.judge.regression import Slope, slope
from inferdiff.judge.sampling import Ranked


def drawn(seed, true, groups=16, rows=40):
    """Noise with heavy tails, and with a part that each sequence shares."""
    random, numbers = np.random.RandomState(seed), np.repeat(np.arange(groups), rows)
    direction = random.standard_t(3, (groups * rows, 5))
    shared = 0.1 * random.standard_normal(groups)[numbers, None] * direction
    return slope(true * direction + shared + random.standard_t(2, direction.shape), direction, numbers)


@pytest.mark.parametrize("true", [0.0, 0.3, 500.0])
def test_an_interval_holds_the_true_slope_as_often_as_it_says(true):
    found = [drawn(seed, true) for seed in range(100)]
    assert sum(abs(each.value - true) <= each.reach(1.96) for each in found) >= 90
    assert np.median([each.reach(1.96) for each in found]) < 0.1


def test_the_reach_is_that_of_students_t():
    assert [round(Slope(0, 1, groups).reach(1.96), 1) for groups in (8, 16, 1000)] == [2.4, 2.1, 2.0]


def test_a_direction_that_moves_nothing_gives_no_estimate():
    assert slope(np.ones((9, 2)), np.zeros((9, 2)), np.arange(9)).error == np.inf


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(0.7, 0, 1), (1.5, 0, 1), (1, 40, 1), (0.8, 50, 0.9), (1, 0, 0.99)]
)
def test_ranks_give_what_whole_rows_would(temperature, top_k, top_p):
    rows = -np.sort(-log_softmax(3 * np.random.RandomState(0).standard_normal((4, 20_000))))
    whole = log_softmax(np.where(np.arange(20_000) < (top_k or np.inf), rows / temperature, -np.inf))
    whole = log_softmax(np.where(np.exp(whole).cumsum(-1) - np.exp(whole) < top_p + 1e-12, whole, -np.inf))
    assert Ranked.of(rows).processed(rows[:, :2], temperature, top_k, top_p) == pytest.approx(whole[:, :2], abs=1e-3)
