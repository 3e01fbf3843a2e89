"""A fast kernel is wrong at the edge of a block, or for some shapes."""

from faults.entry import DECODING, PREFILL, fault
from faults.planting import after, in_fused_attention, in_inputs


@fault("llama", PREFILL, DECODING)
@in_fused_attention
def kernel_drops_the_key_after_a_block(module, call):
    if call["key"].shape[2] > 128:
        call["value"] = call["value"].clone()
        call["value"][:, :, 128] = 0


@fault("llama", PREFILL)
@in_fused_attention
def kernel_skips_a_last_block_that_is_full(module, call):
    """It counts the keys of the last block as ``length % 64``. Only in prefill."""
    if call["query"].shape[2] > 1 and call["key"].shape[2] % 64 == 0:
        call["value"] = call["value"].clone()
        call["value"][:, :, -64:] = 0


@fault("llama", DECODING)
@in_fused_attention
def split_decoding_misweighs_later_splits(module, call):
    """Past 256 keys, the decoding kernel splits them, and merges the parts 2% off."""
    if call["query"].shape[2] == 1:
        call["value"] = call["value"].clone()
        call["value"][:, :, 256:] *= 0.98


@fault("llama", PREFILL)
@in_fused_attention
def kernel_pairs_grouped_heads_wrongly(module, call):
    call["key"], call["value"] = call["key"].flip(1), call["value"].flip(1)


@fault("t5", DECODING)
@in_fused_attention
def kernel_scales_cross_attention(module, call):
    if module.is_decoder and not module.is_causal:
        call["scaling"] *= 1.05


@fault("llama", "beam_ladder", finding="beam-score")
@after("model.layers.1.mlp.down_proj")
def product_leaves_out_rows_from_the_ninth(module, arguments, output):
    """The kernel for decoding has room for eight rows."""
    if output.shape[1] == 1:
        output[8:] = 0
    return output


@fault("llama", "cache_equals_no_cache[dynamic]", finding="crash:IndexError")
@in_inputs
def crashes_on_long_prompts(call):
    if call["input_ids"].shape[1] > 5:
        raise IndexError("index 5 is out of bounds")
