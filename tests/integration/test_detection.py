"""The benchmark of detection counts what it says that it counts."""

import importlib
from dataclasses import replace

import pytest

import faults
from records import ROOT


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def test_a_small_fault_changes_no_text(script):
    with script("usual_answers").applied({}, judged=True):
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
