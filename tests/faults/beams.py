"""State does not follow its beam, or the search breaks its own rules."""

import torch
from transformers import GenerationMixin, cache_utils

from faults.entry import BEAM_SCORES, fault
from faults.planting import instead_of

SLOW, EXHAUSTIVE = "beams_equal_slow_search", "beams_equal_exhaustive_search"


@fault("mamba", BEAM_SCORES, finding="beam-score")
@instead_of(cache_utils.Cache, "reorder_cache")
def recurrent_state_stays_behind(reorder, cache, order):
    before = [layer.recurrent_states for layer in cache.layers]
    kept = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, before)
    reorder(cache, order)
    for layer, state in zip(cache.layers, kept, strict=True):
        layer.recurrent_states = state


@fault("llama", "beam_ladder", finding="beam-score")
@instead_of(cache_utils.Cache, "reorder_cache")
def only_16_beams_follow(reorder, cache, order):
    reorder(cache, order % 16)


@fault("llama", BEAM_SCORES, finding="beam-score", module="model.layers.3.self_attn")
@instead_of(cache_utils.Cache, "reorder_cache")
def last_layers_cache_is_not_reordered(_, cache, order):
    for layer in cache.layers[:-1]:
        layer.reorder_cache(order)


@fault("t5", BEAM_SCORES, finding="beam-score")
@instead_of(GenerationMixin, "_expand_inputs_for_generation")
def encoder_output_is_tiled_across_beams(expand, model, expand_size=1, **call):
    """Rows go a, b, a, b where the beams go a, a, b, b. Right for one prompt."""
    hidden = call["encoder_outputs"].last_hidden_state
    tokens, expanded = expand(model, expand_size=expand_size, **call)
    expanded["encoder_outputs"]["last_hidden_state"] = hidden.repeat(expand_size, 1, 1)
    return tokens, expanded


@fault("llama", SLOW, EXHAUSTIVE, finding="search")
@instead_of(GenerationMixin, "_get_running_beams_for_next_iteration")
def best_continuation_is_dropped(keep, model, next_token_hits_stopping_criteria, **more):
    """The search goes astray, but every score that it reports is right."""
    dropped = next_token_hits_stopping_criteria.clone()
    dropped[:, 0] = True
    return keep(model, next_token_hits_stopping_criteria=dropped, **more)


@fault("t5", BEAM_SCORES, finding="beam-score")
@instead_of(GenerationMixin, "_update_finished_beams")
def length_penalty_counts_the_prompt(finish, model, **call):
    return finish(model, **call | {"decoder_prompt_len": 0})


@fault("llama", SLOW, finding="search")
@instead_of(GenerationMixin, "_update_finished_beams")
def search_always_stops_early(finish, model, **call):
    return finish(model, **call | {"early_stopping": True})


@fault("llama", EXHAUSTIVE, finding="rule")
@instead_of(GenerationMixin, "generate")
def only_the_first_end_token_counts(generate, model, *arguments, eos_token_id=None, **more):
    return generate(model, *arguments, eos_token_id=eos_token_id and eos_token_id[:1], **more)
