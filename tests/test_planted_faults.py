"""Every check fails on a fault of the kind that it exists for, and says so in a way that helps."""

import pytest

import faults
from helpers import result_of, results_of

CAUGHT = [
    ("llama", faults.rope_frequencies_1_percent_high, "prompts_match_the_reference", "scores"),
    ("llama", faults.wrong_norm_epsilon, "prompts_match_the_reference", "scores"),
    ("llama", faults.one_attention_scale_10_percent_high, "prompts_match_the_reference", "scores"),
    ("llama", faults.returns_nan, "prompts_match_the_reference", "scores"),
    ("llama", faults.stuck_on_one_token, "prompts_match_the_reference", "scores"),
    ("mixtral", faults.router_prefers_the_first_expert, "prompts_match_the_reference", "routing"),
    ("llama", faults.best_continuation_is_dropped, "one_beam_equals_greedy", "tokens"),
    ("mamba", faults.recurrent_state_stays_behind, "beam_scores_survive_rescoring", "beam-score"),
    ("t5", faults.length_penalty_counts_the_prompt, "beam_scores_survive_rescoring", "beam-score"),
    ("llama", faults.best_continuation_is_dropped, "beams_equal_slow_search", "search"),
    ("llama", faults.search_always_stops_early, "beams_equal_slow_search", "search"),
    ("llama", faults.best_continuation_is_dropped, "beams_equal_exhaustive_search", "search"),
    ("llama", faults.only_the_first_end_token_counts, "beams_equal_exhaustive_search", "rule"),
    ("llama", faults.only_16_beams_follow, "beam_ladder", "beam-score"),
    *(("llama", fault, f"cache_equals_no_cache[{kind}]", "scores") for kind, fault in faults.CACHE_FAULTS.items()),
    ("llama", faults.padding_is_attended, "padded_batch_equals_alone", "scores"),
    ("t5", faults.padding_is_attended, "padded_batch_equals_alone", "scores"),
    ("llama", faults.positions_restart_with_each_piece, "chunked_prefill_equals_whole", "scores"),
    ("llama", faults.positions_restart_with_each_piece, "continued_conversation_equals_fresh", "scores"),
    ("llama", faults.rollback_spoils_the_cache, "speculative_equals_greedy[assistant]", "scores"),
    ("llama", faults.rollback_spoils_the_cache, "speculative_equals_greedy[lookup]", "scores"),
    ("t5", faults.kernel_masks_the_encoder_causally, "prefill_equals_eager[flash]", "scores"),
    ("t5", faults.kernel_scales_cross_attention, "decoding_equals_eager[flash]", "scores"),
    ("llama", faults.kernel_drops_the_key_after_a_block, "prefill_equals_eager[flash]", "scores"),
    ("llama", faults.kernel_drops_the_key_after_a_block, "decoding_equals_eager[flash]", "scores"),
    ("llama", faults.kernel_pairs_grouped_heads_wrongly, "prefill_equals_eager[flash]", "scores"),
    ("mistral", faults.kernel_ignores_the_mask, "prefill_equals_eager[flash]", "scores"),
    ("llama", faults.kernel_ignores_the_mask, "padding_equals_eager[flash]", "scores"),
]


@pytest.mark.parametrize(
    ("model", "fault", "check", "kind"), CAUGHT, ids=[f"{n}-{row[0]}-{row[2]}" for n, row in enumerate(CAUGHT)]
)
def test_fault_is_caught(model, fault, check, kind):
    result = result_of(f"tiny:{model}", check, plant=fault)
    assert (result.verdict, result.kind) == ("diverged", kind), result.reason


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("model", "fault", "check"),
    [
        ("t5", faults.kernel_masks_the_encoder_causally, "prefill_equals_eager[flash]"),
        ("mixtral", faults.only_16_beams_follow, "beam_ladder"),
    ],
)
def test_large_faults_show_in_16_bits_too(model, fault, check, dtype):
    assert result_of(f"tiny:{model}", check, plant=fault, dtype=dtype).verdict == "diverged"


def test_lost_beam_state_is_shrunk_and_told_apart_from_greedy_decoding():
    results = results_of("tiny:mamba", "beam_scores", "[dynamic]", plant=faults.recurrent_state_stays_behind)
    assert results["cache_equals_no_cache[dynamic]"].verdict == "pass"
    beams = results["beam_scores_survive_rescoring"]
    assert "not reordered between beams" in beams.hint
    assert beams.input["width"] == 2
    assert [len(prompt) for prompt in beams.input["prompts"]] == [1]


def test_a_fault_on_every_path_is_not_blamed_on_the_beams():
    result = result_of("tiny:llama", "beam_scores", plant=faults.one_attention_scale_10_percent_high)
    assert "also wrong without this feature" in result.hint


def test_a_kernel_fault_is_blamed_on_the_kernel():
    result = result_of("tiny:t5", "prefill_equals_eager[flash]", plant=faults.kernel_masks_the_encoder_causally)
    assert "fault is in the flash kernel" in result.hint


def test_a_crash_is_shrunk_to_the_shortest_prompt():
    result = result_of("tiny:llama", "[dynamic]", plant=faults.crashes_on_long_prompts, profile="nightly")
    assert result.verdict == "crashed"
    assert "IndexError: index 5 is out of bounds" in result.reason
    assert len(result.input["prompt"]) == 6


def test_degenerate_output_is_shown_beside_the_references():
    result = result_of("tiny:llama", "prompts_match", plant=faults.stuck_on_one_token)
    assert result.details["output"] == "m" * len(result.details["tokens"])
    assert result.details["expected"] != result.details["output"]
    assert "character run" in result.reason


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [faults.rope_frequencies_1_percent_high, faults.wrong_norm_epsilon, faults.one_attention_scale_10_percent_high],
)
def test_small_faults_are_caught_in_a_real_checkpoint(fault):
    result = result_of("HuggingFaceTB/SmolLM2-135M-Instruct", "prompts_match", plant=fault)
    assert (result.verdict, result.kind) == ("diverged", "scores")
