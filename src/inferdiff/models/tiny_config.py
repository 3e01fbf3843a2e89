"""Shrink an architecture's default config to a few hundred thousand parameters, with windows small enough to cross."""

from __future__ import annotations

from typing import Any

from transformers import AutoConfig

VOCABULARY = 128
PAD, BOS, EOS = 0, 1, 2
_LAYERS = 4

_SIZES = (
    (VOCABULARY, "vocab_size decoder_vocab_size vocab_size_per_layer_input"),
    (_LAYERS, "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers"),
    (64, "hidden_size d_model n_embd n_embed lru_width word_embed_proj_dim attention_hidden_size"),
    (128, "intermediate_size d_ff ffn_dim n_inner encoder_ffn_dim decoder_ffn_dim"),
    (4, "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads"),
    (2, "num_key_value_heads num_experts_per_tok"),
    (16, "head_dim d_kv query_pre_attn_scalar"),
    (8, "rotary_dim time_step_rank mamba_dt_rank"),
    (8, "sliding_window attention_window_size attention_chunk_size window_size chunk_size mamba_chunk_size"),
    (8, "num_experts num_local_experts n_routed_experts"),
    (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (8320, "max_position_embeddings n_positions"),
)
_SMALL = {name: size for size, names in _SIZES for name in names.split()}

_EXCEPTIONS: dict[str, dict[str, Any]] = {
    # Hybrids need a layer of each kind.
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1, 3], "mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16},
    # Its positions start after the padding id, and converters rely on the published one.
    "m2m_100": {"pad_token_id": BOS, "bos_token_id": PAD, "decoder_start_token_id": EOS},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 16},
}


def tiny_config(model_type: str) -> Any:
    config = AutoConfig.for_model(model_type)
    default = config.to_dict()
    changes: dict[str, Any] = {name: size for name, size in _SMALL.items() if default.get(name) is not None}
    if kinds := default.get("layer_types"):
        distinct = list(dict.fromkeys(kinds))
        changes["layer_types"] = [distinct[layer % len(distinct)] for layer in range(_LAYERS)]
    changes |= {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
    if config.is_encoder_decoder:
        changes["decoder_start_token_id"] = BOS
    else:
        changes["tie_word_embeddings"] = False  # a random model with tied embeddings mostly echoes its last token
        if "is_decoder" in default:
            changes["is_decoder"] = True
    return AutoConfig.for_model(model_type, **changes | _EXCEPTIONS.get(model_type, {}))
