"""Shrink an architecture's default config to a few hundred thousand parameters, with windows small enough to cross."""

from __future__ import annotations

from typing import Any

from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

VOCABULARY = 128
PAD = 0
BOS = 1
EOS = 2
_LAYERS = 4

CAUSAL = tuple(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_SEQ2SEQ = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
MODEL_TYPES = tuple(sorted({*CAUSAL, *_SEQ2SEQ}))

_DEPTHS = "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers"
_SIZES = (
    (VOCABULARY, "vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    (VOCABULARY, "src_vocab_size tgt_vocab_size shape_vocab_size pronunciation_vocab_size"),
    (_LAYERS, f"{_DEPTHS} num_encoder_layers num_blocks"),
    (64, "hidden_size d_model n_embd n_embed lru_width word_embed_proj_dim attention_hidden_size emb_dim"),
    (64, "embedding_dim input_embedding_size output_embedding_size out_hidden_size ple_embed_dim"),
    (128, "intermediate_size d_ff ffn_dim n_inner encoder_ffn_dim decoder_ffn_dim dff dim_ff d_inner ffn_hidden_size"),
    (128, "dense_intermediate_size first_dense_intermediate_size intermediate_size_mlp mlp_only_intermediate_size"),
    (128, "feed_forward_size mamba_d_ssm"),
    (4, "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads attention_heads"),
    (4, "num_encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads"),
    (4, "linear_num_heads linear_num_value_heads index_n_heads"),
    (2, "num_key_value_heads num_experts_per_tok swa_num_key_value_heads linear_num_key_heads moe_topk"),
    (16, "head_dim d_kv query_pre_attn_scalar d_head dim_head attention_head_size swa_head_dim global_head_dim"),
    (16, "qk_nope_head_dim v_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim index_head_dim"),
    (16, "kv_lora_rank q_lora_rank o_lora_rank hc_lowrank hidden_size_per_layer_input laurel_rank"),
    (16, "mamba_d_head mamba_head_dim mamba_d_state ssm_state_size shape_embed_dim pronunciation_embed_dim"),
    (8, "rotary_dim time_step_rank mamba_dt_rank qk_rope_head_dim mamba_n_heads mamba_num_heads"),
    (8, "sliding_window attention_window_size attention_chunk_size window_size chunk_size mamba_chunk_size"),
    (8, "sliding_window_size local_attention local_radius attention_window num_global_tokens"),
    (8, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"),
    (32, "moe_shared_expert_intermediate_size shared_experts_intermediate_size"),
    (1, "n_shared_experts n_input_layers n_output_layers n_layers_per_attn_res_block loop_layer_index_start"),
    (3, "loop_layer_index_end"),
    (8320, "max_position_embeddings n_positions"),
)
_SMALL = {name: size for size, names in _SIZES for name in names.split()}
"""The size that each field of a config gets, if the architecture has it."""
_AT_MOST = {"depth": 1, "first_k_dense_replace": 1, "num_dense_layers": 1, "num_kv_shared_layers": 2}
_AT_MOST |= {"n_group": 2, "num_expert_group": 2, "topk_group": 1, "index_num_heads": 2}
"""Fields that are only lowered to these values, never raised."""
_NEVER_NONE = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_shared_experts")
"""These get their size even if their default is ``None``."""

_INDEXER = {"n_heads": 4, "kv_heads": 1, "head_dim": 16, "budget": 2048, "compress_ratio": 4}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [1, 1, 0]}
_EXCEPTIONS: dict[str, dict[str, Any]] = {
    # Hybrids need a layer of each kind.
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "full_attn_idxs": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "zamba": {"attention_hidden_size": 128, "layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zamba2": {"num_key_value_heads": 4, "attention_hidden_size": 128},
    # Its indexed layers round keys and values to 4 bits, so no pass in higher precision is their truth.
    "kolibri1_1": {"index_layers": None, "kv_source_layers": [0, 1, 2, 3], "layer_types": ["sliding_attention"] * 4},
    # These build a mask of their context squared.
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "max_position_embeddings": 1088},
    "openai-gpt": {"n_positions": 1088},
    "prophetnet": {"max_position_embeddings": 256},
    # These defaults describe no model that runs.
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0}},
    "qwen4_exp_text": {f"indexer_{name}": size for name, size in _INDEXER.items()},
    "xlm": {"causal": True},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "whisper": {"is_encoder_decoder": False, "decoder_start_token_id": BOS, "begin_suppress_tokens": None},
    "dots3_note_text": {"per_layer_config": {}},
    "dots3_note_vision_encoder": {"adapter_in_dim": 64, "adapter_out_dim": 64, "per_layer_config": {}},
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_out_dim": 64},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    **{f"blt_local_{part}": {"hidden_size_global": 64} for part in ("encoder", "decoder")},
    # Its sections of RoPE must fit into a head, or llama.cpp aborts. For text, all sections have the same position.
    **{name: {"rope_parameters": _SECTIONS} for name in ("qwen3_5_text", "qwen3_5_moe_text")},
    # Its positions start after the padding id, and converters rely on the published one.
    "m2m_100": {"pad_token_id": BOS, "bos_token_id": PAD, "decoder_start_token_id": EOS},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 16},
    "hrm_text": {"num_hidden_layers": 1},  # each layer runs eight times
    "pegasus_x": {"block_size": 8},
    "reformer": {"axial_pos_embds_dim": [16, 48]},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},  # its cache rounds half of this up to 64
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(model_type: str) -> Any:
    kind = CONFIG_MAPPING[model_type]
    return kind(**_changes(kind(), model_type))


def _changes(config: Any, model_type: str) -> dict[str, Any]:
    """The arguments that make a default config tiny."""
    default = config.to_dict()
    changes: dict[str, Any] = {
        name: size
        for name, size in _SMALL.items()
        if default.get(name) or (name in default and name in _NEVER_NONE and default[name] is None)
    }
    changes |= {name: most for name, most in _AT_MOST.items() if (default.get(name) or 0) > most}
    changes |= _layer_lists(default, changes) | _latent_attention(default)
    for name in config.sub_configs:
        part = getattr(config, name)
        if part is not None:
            changes[name] = type(part)(**_changes(part, part.model_type))
    changes |= {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
    if config.is_encoder_decoder:
        changes["decoder_start_token_id"] = BOS
    else:
        changes["tie_word_embeddings"] = False  # a random model with tied embeddings mostly echoes its last token
        if "is_decoder" in default:
            changes["is_decoder"] = True
    return changes | _EXCEPTIONS.get(model_type, {})


def _layer_lists(default: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """The config's lists with an entry for each layer, cut to the tiny depth. Each keeps all its kinds, in turn."""
    depths = {default.get(name) for name in _DEPTHS.split()}
    lists = {}
    for name, values in default.items():
        if not isinstance(values, list) or not values or not (name == "layer_types" or len(values) in depths):
            continue
        distinct = [kind for index, kind in enumerate(values) if kind not in values[:index]]
        kinds = [changes[size] for size in changes if name in (size, f"{size}_per_layer")] or distinct
        lists[name] = [kinds[layer % len(kinds)] for layer in range(_LAYERS)]
    return lists


def _latent_attention(default: dict[str, Any]) -> dict[str, Any]:
    """The sizes of multi-head latent attention, which groups no heads, and makes a head's size of its parts."""
    if not default.get("kv_lora_rank"):
        return {}
    rotary = _SMALL["qk_rope_head_dim"] if default.get("qk_rope_head_dim") else 0
    whole = rotary + _SMALL["qk_nope_head_dim"]
    sizes = {"num_key_value_heads": _SMALL["num_attention_heads"], "qk_head_dim": whole}
    sizes["head_dim"] = rotary if default.get("head_dim") == default.get("qk_rope_head_dim") else whole
    return {name: size for name, size in sizes.items() if name in default}
