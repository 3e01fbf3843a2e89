"""Settings that change the scores, and that only some architectures have: in a GGUF file, and in a config."""

from __future__ import annotations

from typing import Any

from inferdiff.models.facts import Fact
from inferdiff.models.gguf.file import GgufFile

_FIELDS = {
    "expert_count": "num_local_experts num_experts n_routed_experts moe_num_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts moe_k",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling logit_scale",
    "attention.scale": "attention_multiplier",
    "attention.clamp_kqv": "clip_qkv",
    "use_parallel_residual": "use_parallel_residual",
}
"""For each key of the metadata, the fields of a config that may hold it. The first that is set counts."""
_ROPE_BASES = {"rope.freq_base": "full_attention", "rope.freq_base_swa": "sliding_attention"}
"""The keys of a model whose types of layer each have a RoPE of their own."""


def arithmetic_of_both(file: GgufFile, config: Any) -> dict[str, tuple[Fact, Fact]]:
    """The config's fact and the file's, for each setting that both state as one number."""
    expected: dict[str, tuple[str, Any]] = {}
    for key, fields in _FIELDS.items():
        values = {field: getattr(config, field, None) for field in fields.split()}
        if stated := [field for field, value in values.items() if isinstance(value, int | float)]:
            expected[key] = stated[0], values[stated[0]]
    rope = getattr(config, "rope_parameters", None) or {}
    for key, layer_type in _ROPE_BASES.items():
        if layer_type in (getattr(config, "layer_types", None) or ()) and "rope_theta" in (rope.get(layer_type) or {}):
            expected[key] = f"rope_theta of {layer_type}", rope[layer_type]["rope_theta"]
    pairs = {}
    for key, (field, value) in expected.items():
        actual = file.setting(key)
        if isinstance(actual, int | float):
            of_the_config = float(value) if isinstance(actual, float) else value
            pairs[f"config field {field}"] = Fact(of_the_config, field), Fact(actual, f"{file.architecture}.{key}")
    return pairs
