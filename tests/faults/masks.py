"""Tokens attend to what they must not see, or miss what they must."""

import torch

from faults.entry import PADDED, PREFILL, PROMPTS, fault
from faults.planting import before, in_fused_attention, in_inputs
from inferdiff.engines.transformers.releases import cache_in


@fault("llama", PADDED)
@in_inputs
def padding_is_attended(call):
    call["attention_mask"] = None


@fault("t5", PADDED)
@in_fused_attention
def cross_attention_sees_the_encoders_padding(module, call):
    if module.is_decoder and not module.is_causal:
        call["attention_mask"] = None


@fault("llama", "padding_equals_eager[flash]")
@in_fused_attention
def kernel_ignores_the_mask(module, call):
    call["attention_mask"] = None


@fault("t5", PREFILL)
@in_fused_attention
def kernel_masks_the_encoder_causally(module, call):
    if not module.is_decoder:
        call["is_causal"] = True


@fault("llama", "chunked_prefill_equals_whole")
@in_fused_attention
def causal_mask_is_aligned_top_left(module, call):
    """Right while there are as many queries as keys, or one."""
    queries, keys = call["query"].shape[2], call["key"].shape[2]
    if 1 < queries < keys and call["attention_mask"] is not None:
        call["attention_mask"] = call["attention_mask"].tril()


@fault("llama", PROMPTS)
@before("model.layers.2.self_attn")
def one_layer_sees_one_token_ahead(module, arguments, call):
    hidden = call["hidden_states"]
    if call["attention_mask"] is None and (length := hidden.shape[1]) > 1:
        cache = cache_in(call)
        if cache is None or not cache.is_compileable:
            call["attention_mask"] = hidden.new_full((1, 1, length, length), -torch.inf).triu(2)


@fault("llama", PADDED)
@in_fused_attention
def rows_from_the_fifth_take_an_earlier_rows_mask(module, call):
    if (mask := call["attention_mask"]) is not None:
        call["attention_mask"] = mask[torch.arange(len(mask)) % 4]


@fault("llama", PADDED)
@in_inputs
def pad_token_in_a_prompt_is_masked(call):
    """The mask is inferred from the ids, as where the pad token is also the end of a turn."""
    tokens, mask = call["input_ids"], call.get("attention_mask")
    if isinstance(mask, torch.Tensor) and mask.shape == tokens.shape:
        mask.masked_fill_(tokens == 0, 0)
