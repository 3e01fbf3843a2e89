"""Which checks tell most for their time, and about what each costs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_COSTS = {
    # The first of each suite runs before all others anyway. These lead theirs.
    "metadata_match_the_original": 1,
    "ids_match": 2,
    "auto_tokenizer_matches_its_file": 5,
    "prompts_match_the_reference": 10,
    "runtime_equals_dequantized": 3,
    "prefill_equals_eager": 3,
    "output_matches_golden": 2,
    "reply_is_right_at_each_stage": 5,
    "load_equals_alone": 5,
    "adapter_equals_merged_weights": 3,
    "call_order_changes_nothing": 6,
    "translations_match_the_reference": 10,
    # By how many planted faults each catches that no earlier one does, for its time.
    "cache_equals_no_cache": 1,
    "padded_batch_equals_alone": 3,
    "beam_scores_survive_rescoring": 2,
    "weights_lose_only_their_bits": 5,
    "chunked_prefill_equals_whole": 1,
    "decoding_equals_eager": 3,
    "padding_equals_eager": 2,
    "reused_prefix_equals_fresh": 2,
    "continued_conversation_equals_fresh": 2,
    "speculative_equals_greedy": 2,
    "beams_equal_exhaustive_search": 4,
    "beam_ladder": 6,
    "beams_equal_slow_search": 7,
    "pooled_scores_have_no_bias": 5,
    "tokens_follow_the_setting": 2,
    "output_satisfies_constraint": 2,
    "options_are_applied": 2,
}
"""In the order in which they run. A unit is about one short generation and its judging."""
_SLOW = {
    "long_context_matches_the_reference": 20,
    "drafts_keep_the_distribution": 15,
    "long_output_matches_the_reference": 40,
    "loss_on_text": 50,
    "loss_on_code_completions": 50,
    "compiled_equals_uncompiled": 200,
}
"""These run last. Any other check runs between the two tables, at the usual cost."""
_USUAL, _COMPILED_KERNEL, _POOLED_IN_16_BITS = 2, 200, 60


def name_of(check: Mapping[str, Any]) -> str:
    """Without its variant. ``check`` has the fields of a result."""
    return str(check["check"]).partition("[")[0]


def rank(check: Mapping[str, Any]) -> int:
    names, name = [*_COSTS, "", *_SLOW], name_of(check)
    return len(names) if _compiles_a_kernel(check) else names.index(name if name in names else "")


def cost(check: Mapping[str, Any]) -> float:
    if name_of(check) == "pooled_scores_have_no_bias" and check["dtype"] != "float32":
        return _POOLED_IN_16_BITS
    return _COMPILED_KERNEL if _compiles_a_kernel(check) else (_COSTS | _SLOW).get(name_of(check), _USUAL)


def _compiles_a_kernel(check: Mapping[str, Any]) -> bool:
    return str(check["check"]).endswith("[flex]")
