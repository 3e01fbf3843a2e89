"""The benchmarks of detection and of time count what they say that they count. No test here asserts a figure."""

import json
import sys
from dataclasses import replace

import pytest
from pyinstrument.stack_sampler import build_call_stack
from torch.utils._python_dispatch import TorchDispatchMode

import detection
import faults
import time_shares
import usual_answers
from inferdiff.core.trace import Greedy
from inferdiff.engines.transformers.engine import TransformersEngine
from inferdiff.reference.truth import TransformersReference
from records import python


def test_a_small_fault_changes_no_text():
    with usual_answers.applied({}, judged=True):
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
def test_what_counts_as_caught(fault, caught, monkeypatch):
    run = faults.run
    monkeypatch.setattr(detection, "_healthy", {})
    monkeypatch.setattr(faults, "run", lambda fault, *_, **options: run(fault, *fault.checks, **options))
    assert bool(detection.our_finding(fault)) == caught


class Owners(TorchDispatchMode):
    """Asks whose time each operation would be counted as."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.setdefault(func.name(), set()).add(time_shares.owner(build_call_stack(sys._getframe(), "", None)))
        return func(*args, **(kwargs or {}))


def test_the_benchmark_counts_only_an_engines_own_work_as_its_time(tiny_folder):
    folder = tiny_folder()
    engine = TransformersEngine(folder, "cpu", "float32")
    lean = TransformersReference(folder, "cpu", "float32", resident_truth=False)
    with Owners() as generating:
        [trace] = engine.generate([[9, 8, 7]], Greedy(2))
    with Owners() as judging:
        lean.next_logits(trace.prompt, [trace.tokens], trace.settings)
    assert generating.seen["aten::mm"] == {time_shares.CANDIDATE}
    assert time_shares.OURS in generating.seen["aten::stack"]
    assert judging.seen["aten::mm"] == {time_shares.REFERENCE}
    assert time_shares.OURS in judging.seen["aten::_to_copy"]  # the weights, widened within the model's forward pass


def test_the_profile_of_a_run_gives_each_side_some_time(tmp_path):
    check = ("check", "tiny:llama", "--check=prompts_match", "--dtype=float32", "--device=cpu", f"--out={tmp_path}")
    run = python(time_shares.__file__, tmp_path / "shares.json", "--profile", *check)
    assert run.returncode == 0, run.stderr
    stored = json.loads((tmp_path / "shares.json").read_text())
    assert stored["started"]
    assert all(stored["seconds"][side] for side in (time_shares.CANDIDATE, time_shares.REFERENCE, time_shares.OURS))
