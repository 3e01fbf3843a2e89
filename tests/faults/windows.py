"""A sliding window has the wrong width, or its cache rolls wrongly."""

from transformers import cache_utils

from faults.entry import PREFILL, PROMPTS, fault
from faults.planting import before, in_fused_attention, in_the_model, instead_of


@fault("mistral", PROMPTS)
@in_the_model
def window_is_one_too_wide(model):
    model.config.sliding_window += 1


@fault("mistral", PREFILL)
@in_fused_attention
def kernel_has_no_window(module, call):
    """Decoding is right, as the cache holds no more than the window."""
    if (mask := call["attention_mask"]) is not None and call["query"].shape[2] > 1:
        call["attention_mask"] = (mask.any(-2, keepdim=True) & mask.flip(-1).cummax(-1).values.flip(-1)) | mask


@fault("mistral", "cache_equals_no_cache[static]")
@instead_of(cache_utils.StaticSlidingWindowLayer, "update")
def full_window_rolls_its_keys_but_not_its_values(update, layer, keys, values, *more, **keywords):
    if keys.shape[-2] == 1 and layer.get_seq_length() >= layer.max_cache_len:
        layer.values.copy_(layer.values.roll(1, dims=-2))
    return update(layer, keys, values, *more, **keywords)


@fault("gemma3_text", PROMPTS)
@before("model.layers.2.self_attn")
def one_local_layer_is_global_in_prefill(module, arguments, call):
    if (mask := call["attention_mask"]) is not None and mask.shape[-1] == mask.shape[-2]:
        call["attention_mask"] = None
