"""The rules and tables of the benchmark of detection count what they say that they count."""

import numpy as np
import pytest

from detection_tables import summarise
from inferdiff.core.trace import Greedy, Precision, Trace
from usual_rules import broken_rules


def greedy(*rows):
    logits = np.array(rows, dtype=float)
    return Trace((1,), tuple(logits.argmax(-1).tolist()), Greedy(len(rows)), Precision.plain("float32"), logits=logits)


FALLING = [7, 6.999, 5, 4, 3, 2, 1, 0]


@pytest.mark.parametrize(
    ("first", "dtype", "broken"),
    [
        (FALLING, "float32", set()),
        ([*FALLING[:-1], 1e-5], "float32", {"allclose"}),
        ([6.999, 7, *FALLING[2:]], "float16", {"text equality", "allclose at 1e-4"}),
        ([*FALLING[:-1], 0.2], "bfloat16", {"allclose at 1e-4"}),
        ([*FALLING[:-1], 8], "bfloat16", {"text equality", "top 5", "allclose", "allclose at 1e-4"}),
    ],
)
def test_the_usual_rules(first, dtype, broken):
    second = FALLING if np.argmax(first) == 0 else FALLING[::-1]  # after another token, anything may follow
    assert broken_rules([(greedy(first, second), greedy(FALLING, FALLING))], dtype) == broken


def test_only_an_unexplained_finding_is_a_false_alarm():
    def summary(*results):
        usual = {"check": "a", "dtype": "float32", "rules": [], "multiples": {}, "known": None, "reason": "Why."}
        row = {"name": "healthy a@1", "architecture": "a", "experts": False, "error": None}
        return summarise([row | {"results": [usual | each for each in results]}])

    text, met = summary({"verdict": "pass"}, {"verdict": "not-run"}, {"verdict": "diverged", "known": "a-fault"})
    assert (met, "1 results of" in text, "a-fault: 1" in text) == (True, True, True)
    text, met = summary({"verdict": "pass"}, {"verdict": "crashed"})
    assert (met, "| inferdiff | 1 |" in text) == (False, True)
