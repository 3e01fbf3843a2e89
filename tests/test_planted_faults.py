"""Every check fails on a fault of the kind that it exists for, and says so in a way that helps."""

import pytest

import faults
from helpers import result_of, results_of

IN_A_PINNED_ENGINE = {"llamacpp", "autogptq"}


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(fault, id=name, marks=[pytest.mark.slow] * bool(IN_A_PINNED_ENGINE & set(fault.engines)))
        for name, fault in faults.CATALOGUE.items()
    ],
)
def test_fault_is_caught(fault):
    results = faults.run(fault, *fault.checks, profile=fault.profile, diagnose=0)
    *plain, last = fault.engines
    found = [(result.verdict, result.kind) for result in results if result.engine == last]
    assert found == [(fault.verdict, fault.finding)] * len(fault.checks), [result.reason for result in results]
    assert all(result.verdict == "pass" for result in results if result.engine in plain)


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
    assert "also wrong without this feature" in result.hint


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
