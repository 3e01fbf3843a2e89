"""A finding of sampling, LoRA, Outlines or a session stores its call, and a call with a promise replays by itself."""

import pytest
import transformers
from outlines.backends.outlines_core import OutlinesCoreLogitsProcessor

import faults
import request_faults
from helpers import result_of, results_of
from inferdiff.report.causes import by_cause

SUITES = {"suites": ("decoding", "sampling", "lora", "state", "constrained")}
mask_adds_one = faults.replacing(
    OutlinesCoreLogitsProcessor,
    "_bias_logits_torch",
    lambda real, processor, rows, scores: real(processor, rows, scores) + 1,
)


@pytest.mark.parametrize(
    ("check", "plant", "method"),
    [
        ("options_are_applied[alone]", request_faults.processors_run_twice, "generate_with_options"),
        ("options_are_applied[beams]", request_faults.penalty_reads_the_first_beam, "search_with_options"),
        (
            "stop_strings_end_the_output[padded]",
            request_faults.stop_strings_are_seen_one_step_late,
            "generate_with_options",
        ),
        ("adapter_equals_merged_weights", request_faults.adapter_scale_is_not_applied, "with_lora"),
        ("output_satisfies_constraint[choice]", mask_adds_one, "generate_constrained"),
    ],
)
def test_the_shrunk_call_fails_by_itself_until_the_fault_is_gone(check, plant, method):
    result = result_of("tiny:llama", check, plant=plant, diagnose=600, **SUITES)
    assert (result.verdict, result.request["method"]) == ("diverged", method)
    assert not [note for note in result.notes if "stopped" in note]
    for stored_input in (result.input, {"request": result.request}):
        faulty = result_of("tiny:llama", check, plant=plant, replay=stored_input, diagnose=0, **SUITES)
        healthy = result_of("tiny:llama", check, replay=stored_input, diagnose=0, **SUITES)
        assert (faulty.kind, healthy.verdict) == (result.kind, "pass"), healthy.reason


def test_a_crash_on_stop_strings_shrinks_to_an_input_that_passes_once_it_is_fixed():
    def refuse(real, criteria, ids, scores, **more):
        raise RuntimeError("planted")

    check = "stop_strings_end_the_output[alone]"
    plant = faults.replacing(transformers.StopStringCriteria, "__call__", refuse)
    result = result_of("tiny:llama", check, plant=plant, diagnose=600)
    assert (result.verdict, "settings" in result.input) == ("crashed", False)
    assert result_of("tiny:llama", check, replay=result.input).verdict == "pass"


def test_the_call_of_a_session_holds_the_whole_order():
    result = result_of("tiny:llama", "call_order_changes_nothing", plant=faults.first_calls_prompt_length_is_kept)
    assert result.request["arguments"]["steps"] == result.input["calls"]


def test_a_fault_of_the_adapter_is_not_taken_for_one_of_plain_decoding():
    def plant(engine):
        faults.wrong_norm_epsilon(engine)
        request_faults.adapter_scale_is_not_applied(engine)

    results = results_of("tiny:llama", "prompts_match", "adapter_equals", plant=plant, diagnose=0, **SUITES)
    assert [result.kind for result in results.values()] == ["scores", "scores"]
    assert len(by_cause(results.values())) == 2
