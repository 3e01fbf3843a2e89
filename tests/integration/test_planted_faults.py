"""Every check fails on a fault of the kind that it exists for, and says so in a way that helps."""

import json
from dataclasses import replace

import pytest

import faults
import plant_faults
from faults import trial
from helpers import result_of, results_of
from records import a_result, python


@pytest.mark.slow
@pytest.mark.parametrize("fault", faults.as_parameters(pinned=True))
def test_fault_in_a_pinned_engine_is_caught(fault):
    """tests/quick/test_catalogue.py has the other faults."""
    faults.assert_caught(fault)


def test_one_beam_that_goes_astray_differs_from_greedy_decoding():
    result = result_of("tiny:llama", "one_beam_equals_greedy", plant=faults.best_continuation_is_dropped, diagnose=0)
    assert (result.verdict, result.kind) == ("diverged", "tokens")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("model", "fault", "check"),
    [
        ("t5", faults.kernel_masks_the_encoder_causally, "prefill_equals_eager[flash]"),
        ("mixtral", faults.only_16_beams_follow, "beam_ladder"),
    ],
)
def test_large_faults_show_in_16_bits_too(model, fault, check, dtype):
    assert result_of(f"tiny:{model}", check, plant=fault, dtype=dtype, diagnose=0).verdict == "diverged"


def test_lost_beam_state_is_shrunk_and_told_apart_from_greedy_decoding():
    results = results_of(
        "tiny:mamba", "beam_scores", "[dynamic]", plant=faults.recurrent_state_stays_behind, diagnose=120
    )
    assert results["cache_equals_no_cache[dynamic]"].verdict == "pass"
    beams = results["beam_scores_survive_rescoring"]
    assert "not reordered between beams" in beams.hint
    assert beams.input["width"] == 2
    assert [len(prompt) for prompt in beams.input["prompts"]] == [1]


def test_a_fault_on_every_path_is_not_blamed_on_the_beams():
    result = result_of("tiny:llama", "beam_scores", plant=faults.one_attention_scale_10_percent_high, diagnose=0)
    assert "also wrong without the feature under test" in result.hint


def test_a_kernel_fault_is_blamed_on_the_kernel():
    result = result_of(
        "tiny:t5", "prefill_equals_eager[flash]", plant=faults.kernel_masks_the_encoder_causally, diagnose=0
    )
    assert "fault is in the flash kernel" in result.hint


def test_a_crash_is_shrunk_to_the_shortest_prompt():
    result = result_of("tiny:llama", "[dynamic]", plant=faults.crashes_on_long_prompts, diagnose=120)
    assert result.verdict == "crashed"
    assert "IndexError: index 5 is out of bounds" in result.reason
    assert len(result.input["prompt"]) == 6


def test_degenerate_output_is_shown_beside_the_references():
    result = result_of("tiny:llama", "prompts_match", plant=faults.stuck_on_one_token, diagnose=120)
    assert result.details["output"] == "m" * len(result.details["tokens"])
    assert result.details["expected"] != result.details["output"]
    assert "character run" in result.reason


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [faults.rope_frequencies_1_percent_high, faults.wrong_norm_epsilon, faults.one_attention_scale_10_percent_high],
)
def test_small_faults_are_caught_in_a_real_checkpoint(fault):
    result = result_of("HuggingFaceTB/SmolLM2-135M-Instruct", "prompts_match", plant=fault, diagnose=0)
    assert (result.verdict, result.kind) == ("diverged", "scores")


def test_a_fault_in_fused_attention_meets_each_of_torchs_kernels_that_runs():
    tried = trial.trial(faults.kernel_pairs_grouped_heads_wrongly, "cpu", "float32")
    assert tried.outcome == trial.CAUGHT
    verdicts = {check.partition("[")[2][:-1]: seen["verdict"] for check, seen in tried.checks.items()}
    assert verdicts == {"flash": "diverged", "efficient": "not-run", "cudnn": "not-run"}
    assert tried.checks["prefill_equals_eager[flash]"]["healthy"]["verdict"] == "pass"


@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        (replace(faults.returns_nan, checks=("prefill_equals_eager[cudnn]",)), trial.NOT_RUN),
        (replace(faults.returns_nan, plant=lambda engine: None), trial.MISSED),
        (replace(faults.returns_nan, plant=faults.crashes_on_long_prompts.plant), trial.NOT_RUN),
        (replace(faults.returns_nan, model="tiny:mamba", checks=("chunked_prefill_equals_whole",)), trial.MASKED),
        (replace(faults.returns_nan, obstacle="it has no such path"), trial.NO_PLACE),
    ],
    ids=["no check runs", "nothing is wrong", "the planting crashes", "the check fails anyway", "no place"],
)
def test_a_fault_is_not_caught_unless_it_is_what_turns_a_check_red(fault, outcome):
    assert trial.trial(fault, "cpu", "float32").outcome == outcome


def test_a_finding_that_the_healthy_model_gives_too_is_reported_as_one(monkeypatch):
    monkeypatch.setattr(trial, "_healthy", lambda *where: a_result(verdict="diverged", reason="It is off."))
    tried = trial.trial(faults.returns_nan, "cpu", "float32")
    assert (tried.outcome, tried.reason) == (trial.ALARM, "prompts_match_the_reference: It is off.")


def test_a_pass_is_no_miss_once_the_process_has_lost_its_device(monkeypatch):
    monkeypatch.setattr(trial, "sticky_cuda_error", lambda: RuntimeError("device-side assert triggered"))
    assert (
        trial.trial(replace(faults.returns_nan, plant=lambda engine: None), "cpu", "float32").outcome == trial.NOT_RUN
    )


def test_the_faults_that_bfloat16_hides_are_in_the_catalogue():
    assert faults.CATALOGUE.keys() >= trial.HIDDEN_IN_BFLOAT16


def test_the_script_stores_each_trial_and_exits_1_for_a_missed_fault(tmp_path):
    named = "wrong_norm_epsilon", "returns_nan"
    ran = python(plant_faults.__file__, *named, "--device=cpu", "--dtype=bfloat16", f"--out={tmp_path / 'trials'}")
    assert ran.returncode == 1, ran.stderr
    rows = map(json.loads, (tmp_path / "trials").read_text().splitlines())
    assert {row["fault"]: row["outcome"] for row in rows} == dict(zip(named, ("missed", "caught"), strict=True))
