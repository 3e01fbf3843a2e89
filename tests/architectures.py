"""Tiny models of the architectures that llama.cpp's converter takes, and their round trip through it."""

from unittest import mock

import torch
from safetensors.torch import load_file, save_file

import converted
from inferdiff.engines.llamacpp.converter import SCRIPT, Converter
from inferdiff.models.tiny import write_tiny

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
LIKE_PUBLISHED = {
    **dict.fromkeys(("gemma", "gemma2", "cohere", "gemma4_text", "lfm2_moe", "youtu"), TIED),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), LINEAR),
    "gemma3_text": SLIDING | TIED,
    "beam": {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]},
    "cohere2": TIED | {"rotary_pct": 1.0},
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon_h1": {"head_dim": 16} | MULTIPLIERS,
    "flint": {"no_rope_layer_indices": [3]},
    "gpt2": {"n_ctx": 8320},
    "minimax_m2": {"rotary_dim": 16},
    "phi": {"num_key_value_heads": 4, "intermediate_size": 256},
    "olmoe": {"num_key_value_heads": 4},
    "mamba": {"time_step_rank": 32},
    "jamba": {"mamba_dt_rank": 32},
    "deepseek_v3": LATENT | ONE_GROUP | NO_DRAFTS | {"scoring_func": "sigmoid"},
    "qwen3_moe": {"norm_topk_prob": True},
    "smollm3": {"no_rope_layers": [1, 1, 1, 0]},
}
"""The changes that make a tiny model like the published ones, in sizes that llama.cpp takes."""


def write_model(model_type, folder, **changes):
    """A tiny model in which no tensor is constant, so that none can be taken for another."""
    write_tiny(model_type, 0, folder, **LIKE_PUBLISHED.get(model_type, {}) | changes)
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
