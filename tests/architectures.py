"""Tiny models of the architectures that llama.cpp's converter takes, and their round trip through it."""

import shutil
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

import converted
from inferdiff.engines.llamacpp.converter import SCRIPT, Converter
from inferdiff.models.checkpoint_source import checkpoint_source
from inferdiff.models.gguf.layouts import LAYOUTS
from inferdiff.models.gguf.restore import open_gguf
from inferdiff.models.tiny import write_tiny
from inferdiff.models.tiny_config import tiny_config

_WITH_IMAGES = ("gemma3", "gemma4", "gemma4_unified", "llama4", "qwen3_5", "qwen3_5_moe")
"""Types whose published configs hold the model for text beside a vision tower."""
MODEL_TYPES = sorted(LAYOUTS.keys() - {"gemma4_unified_text"} | {*_WITH_IMAGES})
"""A type for each known layout. No class runs the text of gemma4_unified alone."""

TIED = {"tie_word_embeddings": True}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 32, "v_head_dim": 32, "qk_head_dim": 40}
ONE_GROUP = {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 8}
NO_DRAFTS = {"num_nextn_predict_layers": 0}
LINEAR = {"linear_num_value_heads": 6}
SLIDING = {"layer_types": ["sliding_attention"] * 5 + ["full_attention"], "num_hidden_layers": 6}
MULTIPLIERS = {
    **{"embedding_multiplier": 1.1, "lm_head_multiplier": 0.9, "key_multiplier": 0.8, "mlp_multipliers": [0.7, 1.2]},
    **{"attention_in_multiplier": 1.3, "attention_out_multiplier": 0.6, "ssm_in_multiplier": 1.4},
    **{"ssm_out_multiplier": 0.5, "ssm_multipliers": [0.75, 0.85, 0.95, 1.05, 1.15]},
}
EVERY_FOURTH = {"layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
DENSE_FIRST = {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
CHUNKED = {"layer_types": ["chunked_attention"] * 3 + ["full_attention"]}
SIGMOID = {"scoring_func": "sigmoid"}
DEEPSEEK = LATENT | ONE_GROUP | NO_DRAFTS | SIGMOID | DENSE_FIRST | {"first_k_dense_replace": 1}
LIKE_PUBLISHED = {
    **dict.fromkeys(("gemma", "gemma2"), TIED),
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), TIED | {"final_logit_softcapping": 30.0}),
    **dict.fromkeys(("cohere", "lfm2_moe"), TIED),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), LINEAR),
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite", "glm_moe_dsa"), DEEPSEEK),
    **dict.fromkeys(("deepseek_v2", "sarvam_mla"), LATENT | ONE_GROUP),
    **dict.fromkeys(("glm4_moe", "solar_open", "param2moe", "sarvam_moe", "nemotron_h"), ONE_GROUP | NO_DRAFTS),
    "afmoe": EVERY_FOURTH | {"mup_enabled": True, "score_func": "sigmoid", "route_norm": True},
    "bamba": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0}},
    "beam": ONE_GROUP | DENSE_FIRST,
    "cohere2": TIED | EVERY_FOURTH | {"rotary_pct": 1.0},
    "dots1": ONE_GROUP | SIGMOID | {"num_key_value_heads": 4},
    "exaone4": {"sliding_window": None, "layer_types": ["full_attention"] * 4},
    "exaone_moe": ONE_GROUP | SIGMOID | EVERY_FOURTH | NO_DRAFTS | DENSE_FIRST,
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 2, "ffn_hidden_size": 256},
    "falcon_h1": {"head_dim": 16} | MULTIPLIERS,
    "falcon_mamba": {"time_step_rank": 32},
    "flint": SIGMOID | {"no_rope_layer_indices": [3]},
    "gemma3_text": SLIDING | TIED,
    "gemma3n_text": TIED | {"hidden_size_per_layer_input": 256, "laurel_rank": 64, "num_kv_shared_layers": 0},
    "glm": {"rms_norm_eps": 1e-5},
    "gpt2": {"n_ctx": 8320},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "jamba": {"mamba_dt_rank": 32},
    "laguna": DENSE_FIRST,
    "llama4_text": {"no_rope_layers": [1, 1, 1, 0], "attention_chunk_size": 8192} | CHUNKED,
    "mamba": {"time_step_rank": 32},
    "minimax_m2": SIGMOID | {"rotary_dim": 16},
    "mistral": {"sliding_window": None},
    "olmo3": EVERY_FOURTH,
    "olmoe": {"num_key_value_heads": 4},
    "phi": {"num_key_value_heads": 4, "intermediate_size": 256},
    "qwen3_moe": {"norm_topk_prob": True},
    "smollm3": {"no_rope_layers": [1, 1, 1, 0]},
    "youtu": LATENT | TIED,
}
"""The changes that make a tiny model like the published ones, in sizes that llama.cpp takes."""


def write_model(model_type, folder, **changes):
    """A tiny model in which no tensor is constant, so that none can be taken for another."""
    changes = LIKE_PUBLISHED.get(model_type, {}) | changes
    if text_config := getattr(tiny_config(model_type), "text_config", None):
        for_text = LIKE_PUBLISHED.get(text_config.model_type, {})
        text_config.update(for_text)
        changes |= {"text_config": text_config, "tie_word_embeddings": text_config.tie_word_embeddings}
    write_tiny(model_type, 0, folder, **changes)
    tensors = load_file(folder / "model.safetensors")
    chance = torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.min() == tensor.max():
            tensors[name] = tensor + 0.05 * torch.randn(tensor.shape, generator=chance)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def convert(folder, *flags):
    """The float32 file that the pinned converter makes, in this process."""

    def run(script, arguments):
        return converted.run_in_this_process(script, [*arguments, *flags])

    converter = Converter(converted.worker("llamacpp").with_name(SCRIPT))
    with mock.patch(f"{Converter.__module__}.run", run):
        converter.convert(folder, folder.with_suffix(".gguf"), "float32")
    return folder.with_suffix(".gguf")


def without_weights(folder):
    """A copy of a checkpoint's config and tokenizer."""
    bare = folder.with_name(f"{folder.name}-config")
    return shutil.copytree(folder, bare, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)


def changed_by_a_round_trip(folder, file):
    """The tensors that the float32 ``file`` gives otherwise than the checkpoint, whole or by their last rows."""
    expected = checkpoint_source(folder)
    actual = open_gguf(file).weights(without_weights(folder), "float32")

    def is_same(name, rows):
        values, true = actual.read(name, rows), expected.read(name, rows)
        return values.shape == true.shape and values.is_contiguous() and values.allclose(true, 1e-6, 1e-6)

    shapes = {name: parameter.shape for name, parameter in actual.mapping.parameters.items()}
    pieces = {name: [slice(None), slice(1, None)] if shape else [slice(None)] for name, shape in shapes.items()}
    return [name for name in shapes if not all(is_same(name, rows) for rows in pieces[name])]
