"""Tokens get a wrong position, or a right one is encoded wrongly."""

import torch

from faults.entry import PADDED, PREFILL, PROMPTS, fault
from faults.planting import before, in_inputs, in_the_model

ROTARY = "model.rotary_emb"


def change_positions(arguments, call, change):
    """Models pass positions to their rotary module in either way."""
    if "position_ids" not in call:
        return arguments[0], change(arguments[1]), *arguments[2:]
    call["position_ids"] = change(call["position_ids"])
    return None


@fault("llama", PROMPTS, module=ROTARY)
@in_the_model
def rope_frequencies_1_percent_high(model):
    model.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq * 1.01


@fault("llama", "chunked_prefill_equals_whole", "continued_conversation_equals_fresh")
@in_inputs
def positions_restart_with_each_piece(call):
    if (length := call["input_ids"].shape[1]) > 1:
        call["position_ids"] = torch.arange(length, device=call["input_ids"].device)[None]


@fault("llama", "cache_equals_no_cache[dynamic]")
@in_inputs
def decoding_is_one_position_ahead(call):
    if call["input_ids"].shape[1] == 1 and call.get("position_ids") is not None:
        call["position_ids"] = call["position_ids"] + 1


@fault("gpt2", PADDED)
@in_inputs
def positions_count_the_padding(call):
    call["position_ids"] = None


@fault("llama", "long_context_matches_the_reference")
@before(ROTARY)
def rope_table_ends_at_1024(module, arguments, call):
    return change_positions(arguments, call, lambda positions: positions.clamp(max=1023))


@fault("llama", "long_context_matches_the_reference")
@before(ROTARY)
def positions_are_held_in_float16(module, arguments, call):
    """Exact up to 2,048."""
    return change_positions(arguments, call, torch.Tensor.half)


@fault("t5", PREFILL, module="encoder.block.0.layer.0.SelfAttention")
@in_the_model
def relative_positions_saturate_early(model):
    model.encoder.block[0].layer[0].SelfAttention.relative_attention_max_distance //= 2


@fault("gemma3_text", PROMPTS, module=ROTARY)
@in_the_model
def local_layers_take_the_global_rope_base(model):
    model.model.rotary_emb.sliding_attention_inv_freq = model.model.rotary_emb.full_attention_inv_freq
