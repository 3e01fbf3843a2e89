"""What is kept between steps, or between calls, is not what was put there."""

import torch
from transformers import cache_utils

from faults.entry import DECODING, fault
from faults.planting import before, in_fused_attention, instead_of, state_of
from inferdiff.engines.transformers.releases import cache_in

_FLOAT8 = getattr(cache_utils, "Fp8QuantizedLayer", None)


@fault("llama", "cache_equals_no_cache[dynamic]")
@instead_of(cache_utils.DynamicLayer, "update")
def first_cached_values_are_misread(update, layer, keys, values, *more, **keywords):
    stored_keys, stored_values = update(layer, keys, values, *more, **keywords)
    if keys.shape[-2] == 1:
        stored_values = stored_values.clone()
        stored_values[..., :4, :] *= -1
    return stored_keys, stored_values


@fault("llama", "cache_equals_no_cache[static]")
@in_fused_attention
def empty_slots_of_a_static_cache_are_attended(module, call):
    if call["query"].shape[2] == 1 and call["attention_mask"] is not None:
        call["attention_mask"] = call["attention_mask"] | ~call["key"].any(-1).any(1)[:, None, None]


@fault("llama", "cache_equals_no_cache[float8]", obstacle=None if _FLOAT8 else "it has no float8 cache")
@instead_of(_FLOAT8, "_dequantize")
def quantized_cache_loses_its_scale(dequantize, layer, stored):
    return stored[0].to(dequantize(layer, stored).dtype)


@fault("llama", "speculative_equals_greedy[assistant]", "speculative_equals_greedy[lookup]")
@instead_of(cache_utils.Cache, "crop")
def rollback_spoils_the_cache(crop, cache, count):
    crop(cache, count)
    for layer in cache.layers if count else ():
        layer.values[..., -1, :] = 0


@fault("llama", DECODING)
@instead_of(cache_utils.DynamicLayer, "update")
def first_value_of_a_new_page_is_lost(update, layer, keys, values, *more, **keywords):
    """Pages hold 256 tokens, and only decoding opens one in this way."""
    if keys.shape[-2] == 1 and (length := layer.get_seq_length()) and length % 256 == 0:
        values = torch.zeros_like(values)
    return update(layer, keys, values, *more, **keywords)


@fault("mamba", "cache_equals_no_cache[dynamic]")
@before("backbone.layers.1.mixer")
def one_layers_convolution_state_is_lost(module, arguments, call):
    if (state := state_of(call, "conv", 1)) is not None:
        state.zero_()


@fault("llama", "call_order_changes_nothing", finding="state")
@before("")
def first_calls_prompt_length_is_kept(model, arguments, call):
    """The model remembers where decoding starts, and nothing makes it forget."""
    if (cache := cache_in(call)) is None or call.get("position_ids") is None:
        return
    if not cache.get_seq_length():
        length = call["input_ids"].shape[1]
        model.shift = vars(model).setdefault("first_length", length) - length
    else:
        call["position_ids"] = call["position_ids"] + getattr(model, "shift", 0)
