"""Faults of several kinds that no limit or input was chosen for. Their rate is reported apart from the catalogue's."""

import torch
from transformers import cache_utils

from faults.entry import DECODING, PADDED, PREFILL, PROMPTS, fault
from faults.planting import after, before, in_fused_attention, in_the_model, instead_of

CACHE = "cache_equals_no_cache[dynamic]"


@fault("llama", PROMPTS)
@after("model.embed_tokens")
def embeddings_are_3_percent_large(module, arguments, output):
    return output * 1.03


@fault("llama", PROMPTS)
@before("model.layers.3.self_attn.o_proj")
def one_head_of_the_last_layer_is_halved(module, arguments, call):
    heads = arguments[0].clone()
    heads[..., : heads.shape[-1] // 4] /= 2
    return (heads,)


@fault("llama", PROMPTS)
@after("model.layers.2.mlp.act_fn")
def one_silu_is_a_gelu(module, arguments, output):
    return torch.nn.functional.gelu(arguments[0])


@fault("llama", CACHE)
@instead_of(cache_utils.DynamicLayer, "update")
def decoding_reads_keys_2_percent_large(update, layer, keys, values, *more, **keywords):
    stored_keys, stored_values = update(layer, keys, values, *more, **keywords)
    return stored_keys * (1.02 if keys.shape[-2] == 1 else 1), stored_values


@fault("mixtral", PROMPTS)
@before("model.layers.1.mlp.experts")
def one_layers_second_expert_counts_a_tenth_less(module, arguments, call):
    hidden, chosen, weights = arguments
    return hidden, chosen, weights * weights.new_tensor([1, 0.9])


@fault("llama", PREFILL, DECODING)
@in_fused_attention
def first_values_are_evicted_past_400_tokens(module, call):
    if call["key"].shape[2] > 400:
        call["value"] = call["value"].clone()
        call["value"][:, :, :4] = 0


@fault("llama", PADDED)
@in_fused_attention
def padding_is_masked_with_minus_6(module, call):
    if (mask := call["attention_mask"]) is not None and mask.dtype == torch.bool and mask.shape[2] == 1:
        call["attention_mask"] = torch.where(mask, 0, -6).to(call["query"].dtype)


@fault("llama", PROMPTS)
@after("lm_head")
def logits_get_a_soft_cap_of_30(module, arguments, logits):
    return (30 * torch.tanh(logits.float() / 30)).to(logits.dtype)


@fault("mamba", PROMPTS)
@in_the_model
def one_layers_skip_connection_is_5_percent_weak(model):
    mixer = model.backbone.layers[2].mixer
    mixer.D = torch.nn.Parameter(mixer.D * 0.95)


@fault("qwen2", PROMPTS)
@after("model.layers.1.self_attn.v_proj")
def one_value_bias_is_added_twice(module, arguments, output):
    return output + module.bias
