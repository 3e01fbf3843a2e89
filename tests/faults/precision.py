"""A path rounds more than it says, or overflows."""

import torch
from transformers import GenerationMixin, cache_utils

from faults.entry import BEAM_SCORES, PROMPTS, fault
from faults.planting import after, before, instead_of, state_of


def through(dtype, tensor):
    return tensor.to(dtype).to(tensor.dtype)


@fault("llama", "cache_equals_no_cache[dynamic]")
@instead_of(cache_utils.DynamicLayer, "update")
def cache_is_held_in_float16(update, layer, keys, values, *more, **keywords):
    return update(layer, through(torch.float16, keys), through(torch.float16, values), *more, **keywords)


@fault("llama", PROMPTS)
@before("model.layers.2.mlp.down_proj")
def one_product_runs_in_tf32(module, arguments, call):
    """TF32 has the mantissa of float16."""
    return (through(torch.float16, arguments[0]),)


@fault("mamba", "cache_equals_no_cache[dynamic]")
@before("backbone.layers.2.mixer")
def one_recurrent_state_is_held_in_bfloat16(module, arguments, call):
    if (state := state_of(call, "recurrent", 2)) is not None:
        state.copy_(through(torch.bfloat16, state))


@fault("llama", BEAM_SCORES, finding="beam-score")
@instead_of(GenerationMixin, "_get_top_k_continuations")
def beam_scores_add_up_in_float16(choose, model, accumulated_log_probs, **more):
    rounded = through(torch.float16, accumulated_log_probs)
    return choose(model, accumulated_log_probs=rounded.where(rounded.isfinite(), accumulated_log_probs), **more)


@fault("llama", PROMPTS)
@after("lm_head")
def returns_nan(module, arguments, logits):
    return logits * torch.nan
