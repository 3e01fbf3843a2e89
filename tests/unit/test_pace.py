"""The estimate of the time that is left, by a clock that the test sets."""

import time

import pytest

from inferdiff.core.options import Options
from inferdiff.runner.cost import Cost
from inferdiff.runner.pace import Pace
from records import a_result

WAITING = [(vars(a_result(check=f"check_{number}")), Cost()) for number in range(10)]


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "time", lambda: now[0])
    return now


def test_there_is_no_estimate_before_a_check_has_been_timed():
    assert Pace(Options()).seconds_left(WAITING) is None


@pytest.mark.parametrize("seconds", [0.5, 60])
def test_the_estimate_follows_the_measured_rate_without_the_loading(seconds):
    pace = Pace(Options())
    pace.saw(a_result(seconds=seconds + 30), Cost(), loading=30)
    assert pace.seconds_left(WAITING) == pytest.approx(10 * seconds)


def test_the_estimate_grows_while_a_check_is_overdue(clock):
    pace = Pace(Options())
    pace.saw(a_result(seconds=0.5), Cost())
    pace.starts(Cost())
    assert pace.seconds_left(WAITING) == pytest.approx(5)
    clock[0] += 100
    assert pace.seconds_left(WAITING) > 300


def test_a_check_that_would_not_fit_does_not_start(clock):
    pace = Pace(Options(minutes=1))
    pace.saw(a_result(seconds=20), Cost())
    assert pace.has_time_for(Cost())
    clock[0] += 40
    assert not pace.has_time_for(Cost())
