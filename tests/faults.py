"""Faults to plant. Each takes an engine and changes its model, or what happens while that model runs."""

import contextlib
from unittest import mock

import torch
from transformers import cache_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


def during_calls(engine, patch):
    """Apply a patch to the library only while this engine runs, so that the reference stays healthy."""
    call = engine._call

    @contextlib.contextmanager
    def faulty(*arguments):
        with patch(), call(*arguments) as path:
            yield path

    engine._call = faulty


def replacing(owner, name, wrap):
    """A fault that replaces a method with ``wrap(original, *arguments)``."""

    def patch():
        original = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a, **k: wrap(original, *a, **k))

    return lambda engine: during_calls(engine, patch)


def in_fused_attention(change):
    """A fault in the fast kernel alone. ``change`` edits the arguments of each call."""

    def plant(engine):
        attend = ALL_ATTENTION_FUNCTIONS["sdpa"]

        def faulty(module, query, key, value, mask, **more):
            call = {"query": query, "key": key, "value": value, "attention_mask": mask, **more}
            change(module, call)
            return attend(module, **call)

        during_calls(engine, lambda: mock.patch.dict(ALL_ATTENTION_FUNCTIONS._local_mapping, {"sdpa": faulty}))

    return plant


def in_inputs(change):
    """A fault in what the model is fed. ``change`` edits the arguments of each forward pass."""
    return lambda engine: engine.model.register_forward_pre_hook(lambda _, a, call: change(call), with_kwargs=True)


def rope_frequencies_1_percent_high(side):
    for model in filter(None, (side.model, getattr(side, "truth", None))):
        model.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq * 1.01


def wrong_norm_epsilon(engine):
    for module in engine.model.modules():
        if hasattr(module, "variance_epsilon"):
            module.variance_epsilon = {1e-5: 1e-6, 1e-6: 1e-5}[module.variance_epsilon]


def one_attention_scale_10_percent_high(engine):
    layers = engine.model.model.layers
    layers[len(layers) // 2].self_attn.scaling *= 1.1


def recurrent_state_stays_behind(engine):
    def reorder(cache, order):
        before = [layer.recurrent_states for layer in cache.layers]
        kept = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, before)
        cache.reorder_cache(order)
        for layer, state in zip(cache.layers, kept, strict=True):
            layer.recurrent_states = state
        return cache

    engine.model._reorder_cache = reorder


def only_16_beams_follow(engine):
    def reorder(cache, order):
        cache.reorder_cache(order % 16)
        return cache

    engine.model._reorder_cache = reorder


def best_continuation_is_dropped(engine):
    """The search goes astray, but every score that it reports is right."""
    keep = engine.model._get_running_beams_for_next_iteration

    def faulty(next_token_hits_stopping_criteria, **more):
        dropped = next_token_hits_stopping_criteria.clone()
        dropped[:, 0] = True
        return keep(next_token_hits_stopping_criteria=dropped, **more)

    engine.model._get_running_beams_for_next_iteration = faulty


def length_penalty_counts_the_prompt(engine):
    finish = engine.model._update_finished_beams
    engine.model._update_finished_beams = lambda **call: finish(**call | {"decoder_prompt_len": 0})


def search_always_stops_early(engine):
    finish = engine.model._update_finished_beams
    engine.model._update_finished_beams = lambda **call: finish(**call | {"early_stopping": True})


def only_the_first_end_token_counts(engine):
    generate = engine.model.generate

    def faulty(eos_token_id, **more):
        return generate(eos_token_id=eos_token_id and eos_token_id[:1], **more)

    engine.model.generate = faulty


def stuck_on_one_token(engine):
    def favour(module, arguments, logits):
        logits[..., 16] += 30

    engine.model.lm_head.register_forward_hook(favour)


def crashes_on_long_prompts(engine):
    def check(call):
        if call["input_ids"].shape[1] > 5:
            raise IndexError("index 5 is out of bounds")

    in_inputs(check)(engine)


def returns_nan(engine):
    engine.model.lm_head.register_forward_hook(lambda module, arguments, logits: logits * torch.nan)


def router_prefers_the_first_expert(engine):
    """The engine computes correctly with the experts that it chose, so only the choice shows the fault."""
    gate = engine.model.model.layers[1].mlp.gate

    def faulty(hidden):
        logits = torch.nn.functional.linear(hidden.reshape(-1, gate.hidden_dim), gate.weight)
        scores = logits.float().softmax(-1)
        chosen = torch.topk(scores + 0.2 * (torch.arange(gate.num_experts) == 0), gate.top_k).indices
        weights = scores.gather(-1, chosen)
        return logits, weights / weights.sum(-1, keepdim=True), chosen

    gate.forward = faulty


def _forget_first_value(update, layer, keys, values, *more, **keywords):
    stored_keys, stored_values = update(layer, keys, values, *more, **keywords)
    if keys.shape[-2] == 1:
        stored_values = stored_values.clone()
        stored_values[..., :4, :] *= -1
    return stored_keys, stored_values


CACHE_FAULTS = {
    "dynamic": replacing(cache_utils.DynamicLayer, "update", _forget_first_value),
    "static": replacing(cache_utils.StaticLayer, "update", _forget_first_value),
    "float8": replacing(cache_utils.Fp8QuantizedLayer, "_dequantize", lambda _, layer, stored: stored[0].float()),
}


def _keep_a_rejected_token(crop, cache, count):
    crop(cache, count)
    for layer in cache.layers if count else ():
        layer.values[..., -1, :] = 0


rollback_spoils_the_cache = replacing(cache_utils.Cache, "crop", _keep_a_rejected_token)


@in_inputs
def padding_is_attended(call):
    call["attention_mask"] = None


@in_inputs
def positions_restart_with_each_piece(call):
    if (length := call["input_ids"].shape[1]) > 1:
        call["position_ids"] = torch.arange(length)[None]


@in_fused_attention
def kernel_masks_the_encoder_causally(module, call):
    if not module.is_decoder:
        call["is_causal"] = True


@in_fused_attention
def kernel_drops_the_key_after_a_block(module, call):
    if call["key"].shape[2] > 128:
        call["value"] = call["value"].clone()
        call["value"][:, :, 128] = 0


@in_fused_attention
def kernel_ignores_the_mask(module, call):
    call["attention_mask"] = None


@in_fused_attention
def kernel_pairs_grouped_heads_wrongly(module, call):
    call["key"], call["value"] = call["key"].flip(1), call["value"].flip(1)


@in_fused_attention
def kernel_scales_cross_attention(module, call):
    if module.is_decoder and not module.is_causal:
        call["scaling"] *= 1.05
