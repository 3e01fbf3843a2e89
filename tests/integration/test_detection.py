"""The benchmark of detection counts what it says that it counts."""

import importlib
from dataclasses import replace

import numpy as np
import pytest

import faults
from helpers import ROOT
from inferdiff.core.trace import Greedy, Precision, Trace


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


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
def test_the_usual_rules(first, dtype, broken, script):
    second = FALLING if np.argmax(first) == 0 else FALLING[::-1]  # after another token, anything may follow
    assert script("usual_rules").broken_rules([(greedy(first, second), greedy(FALLING, FALLING))], dtype) == broken


def test_a_small_fault_changes_no_text(script):
    usual_rules = script("usual_rules")
    with usual_rules.applied({}, judged=True):
        [result] = faults.run(faults.wrong_norm_epsilon, "prompts_match", diagnose=0)
    assert (result.verdict, result.details["rules"]) == ("diverged", ["allclose", "allclose at 1e-4"])


@pytest.mark.parametrize(
    ("fault", "caught"),
    [
        (faults.wrong_norm_epsilon, True),
        (replace(faults.crashes_on_long_prompts, finding="scores"), False),
        (replace(faults.wrong_norm_epsilon, plant=None, options={"plant": faults.wrong_norm_epsilon}), False),
    ],
    ids=["planted", "a crash by mistake", "the healthy model has it too"],
)
def test_what_counts_as_caught(fault, caught, script, monkeypatch):
    benchmark, run = script("detection"), faults.run
    monkeypatch.setattr(benchmark, "_healthy", {})
    monkeypatch.setattr(faults, "run", lambda fault, *_, **options: run(fault, *fault.checks, **options))
    assert bool(benchmark.our_finding(fault)) == caught


def test_only_an_unexplained_finding_is_a_false_alarm(script):
    def summary(*results):
        usual = {"check": "a", "dtype": "float32", "rules": [], "multiples": {}, "known": None, "reason": "Why."}
        row = {"name": "healthy a@1", "architecture": "a", "experts": False, "error": None}
        return script("detection_tables").summarise([row | {"results": [usual | each for each in results]}])

    text, met = summary({"verdict": "pass"}, {"verdict": "not-run"}, {"verdict": "diverged", "known": "a-fault"})
    assert (met, "1 results of" in text, "a-fault: 1" in text) == (True, True, True)
    text, met = summary({"verdict": "pass"}, {"verdict": "crashed"})
    assert (met, "| inferdiff | 1 |" in text) == (False, True)
