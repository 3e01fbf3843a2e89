"""What the converter does to the tensors of some architectures, and no shape betrays. Each function undoes one thing.

It takes a parameter and the place of its stored values, and returns the place of its true ones.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from inferdiff.models.gguf.place import Parameter, Place

Rearrangement = Callable[[Parameter, Place], Place]


def _is_of(parameter: Parameter, *modules: str) -> bool:
    return parameter.name.endswith(tuple(f".{module}.{leaf}" for module in modules for leaf in ("weight", "bias")))


def _swapped(values: torch.Tensor, sizes: tuple[int, int, int], axis: int = 0) -> torch.Tensor:
    """Cut an axis into three of these sizes, and exchange the first two."""
    return torch.unflatten(values, axis, sizes).transpose(axis, axis + 1).flatten(axis, axis + 2)


def _by_heads(parts: list[torch.Tensor], heads: int) -> torch.Tensor:
    """The rows of all parts for the first head, then those for the second, and so on."""
    return torch.cat([part.unflatten(0, (heads, -1)) for part in parts], 1).flatten(0, 1)


def rope_on_neighbours(parameter: Parameter, place: Place) -> Place:
    """Each head of the queries and keys has its two halves interleaved, since llama.cpp rotates neighbouring values."""
    if not _is_of(parameter, "q_proj", "k_proj"):
        return place
    config = parameter.config
    heads = config.num_attention_heads if _is_of(parameter, "q_proj") else config.num_key_value_heads
    sizes = (heads, -1, 2)
    return place.then(lambda values: values.unflatten(0, sizes).transpose(1, 2).flatten(0, 2), keeps_rows=False)


def norms_plus_one(parameter: Parameter, place: Place) -> Place:
    """The one that the model adds to the weights of its norms is in the file."""
    is_a_gated_norm = parameter.name.endswith("linear_attn.norm.weight")
    if not parameter.name.endswith("norm.weight") or is_a_gated_norm:
        return place
    return place.then(lambda values: values - 1, keeps_rows=True)


def padded_vocabulary(parameter: Parameter, place: Place) -> Place:
    """Gemma 3n's embedding for each layer has rows of zeros added, for the tokens of images and sound."""
    if not _is_of(parameter, "embed_tokens_per_layer"):
        return place
    return place.then(lambda values: values[: parameter.shape[0]], keeps_rows=True)


def transposed_layers(parameter: Parameter, place: Place) -> Place:
    """GPT-2 holds the matrices of its layers transposed."""
    if not parameter.name.endswith((".c_attn.weight", ".c_proj.weight", ".c_fc.weight")):
        return place
    return place.then(lambda values: values.mT, keeps_rows=False)


def transposed_experts(parameter: Parameter, place: Place) -> Place:
    if not parameter.name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return place
    return place.then(lambda values: values.mT, keeps_rows=True)


def experts_in_one_matrix(parameter: Parameter, place: Place) -> Place:
    """DBRX has the rows of all its experts in one matrix, and the last of its three matrices transposed."""
    if parameter.name.endswith(".experts.mlp.w2"):
        return place.then(lambda values: values.mT.flatten(0, 1), keeps_rows=False)
    if parameter.name.endswith((".experts.mlp.w1", ".experts.mlp.v1")):
        return place.then(lambda values: values.flatten(0, 1), keeps_rows=False)
    return place


def gate_and_up_in_turns(parameter: Parameter, place: Place) -> Place:
    """The model has the outputs of an expert's gate and of its up projection in turns, and the file has them apart."""
    if not parameter.name.endswith(("experts.gate_up_proj", "experts.gate_up_proj_bias")):
        return place
    return place.then(lambda values: _swapped(values, (2, -1, 1), axis=1), keeps_rows=True)


def attention_by_heads(parameter: Parameter, place: Place) -> Place:
    """The model has the queries, keys and values of one head together, and the file has all queries first."""
    if not _is_of(parameter, "query_key_value"):
        return place
    heads = parameter.config.num_attention_heads
    return place.then(lambda values: _swapped(values, (3, heads, -1)), keeps_rows=False)


def attention_by_groups(parameter: Parameter, place: Place) -> Place:
    """Falcon has each key and value after the queries that share them, and the file has all queries first."""
    if not _is_of(parameter, "query_key_value"):
        return place
    config = parameter.config
    has_one_group = config.multi_query and not config.new_decoder_architecture
    groups = 1 if has_one_group else config.num_kv_heads
    of_keys = groups * config.hidden_size // config.num_attention_heads
    sizes = [config.hidden_size, of_keys, of_keys]
    return place.then(lambda values: _by_heads(list(values.split(sizes)), groups), keeps_rows=False)


def linear_attention_by_heads(parameter: Parameter, place: Place) -> Place:
    """Qwen3-Next has the queries, keys, values and gates of one key head together. An older file has them so too."""
    if not _is_of(parameter, "in_proj_qkvz") or len(place.tensors) == 1:
        return place
    config = parameter.config
    heads = config.linear_num_key_heads
    of_keys = heads * config.linear_key_head_dim
    of_values = config.linear_num_value_heads * config.linear_value_head_dim
    sizes = [of_keys, of_keys, of_values, of_values]
    return place.then(lambda values: _by_heads(list(values.split(sizes)), heads), keeps_rows=False)


def tiled_value_heads(parameter: Parameter, place: Place) -> Place:
    """Qwen3.5 groups its value heads by their key head. The file has the first of every group, then the second."""
    _, is_linear, module = parameter.name.partition(".linear_attn.")
    if not is_linear or module == "norm.weight":
        return place
    config = parameter.config
    keys = config.linear_num_key_heads
    sizes = (config.linear_num_value_heads // keys, keys, -1)
    if module == "out_proj.weight":
        return place.then(lambda values: _swapped(values, sizes, axis=1), keeps_rows=True)
    has_queries_and_keys = module.startswith(("in_proj_qkv.", "conv1d."))
    start = 2 * keys * config.linear_key_head_dim if has_queries_and_keys else 0
    return place.then(lambda values: torch.cat([values[:start], _swapped(values[start:], sizes)]), keeps_rows=False)


def folded_multipliers(parameter: Parameter, place: Place) -> Place:
    """The factors that Falcon-H1 applies to the inputs and outputs of its matrices are in the file's."""
    config = parameter.config
    if _is_of(parameter, "in_proj"):
        of_state = config.mamba_n_groups * config.mamba_d_state
        sizes = [config.mamba_d_ssm, config.mamba_d_ssm, of_state, of_state, config.mamba_n_heads]
        factors = [config.ssm_in_multiplier * factor for factor in config.ssm_multipliers]

        def by_parts(values: torch.Tensor) -> torch.Tensor:
            return torch.cat([part.float() / factor for part, factor in zip(values.split(sizes), factors, strict=True)])

        return place.then(by_parts, keeps_rows=False)
    factor = {
        "gate_proj": config.mlp_multipliers[0],
        "down_proj": config.mlp_multipliers[1],
        "q_proj": config.attention_in_multiplier,
        "k_proj": config.attention_in_multiplier * config.key_multiplier,
        "v_proj": config.attention_in_multiplier,
        "o_proj": config.attention_out_multiplier,
        "out_proj": config.ssm_out_multiplier,
        "embed_tokens": config.embedding_multiplier,
        "lm_head": config.lm_head_multiplier,
    }.get(parameter.name.split(".")[-2])
    return place if factor is None else place.then(lambda values: values.float() / factor, keeps_rows=True)
