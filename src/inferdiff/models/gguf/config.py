"""The config of a GGUF file's model, for the architectures whose metadata leave no doubt about it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import transformers

from inferdiff.core.errors import NotRun, first_line
from inferdiff.models.gguf.file import GgufFile
from inferdiff.models.gguf.names import EMBEDDING

try:
    from transformers.integrations.gguf import GGUF_CONFIG_ARCHS, get_gguf_config
except ImportError:
    GGUF_CONFIG_ARCHS = {}

NAME_THE_CONFIG = (
    "Name the original, of which a folder with config.json is enough: `inferdiff compare ORIGINAL FILE`, "
    "or `inferdiff check ORIGINAL -- COMMAND`"
)

_COMMON = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
}
_GPT2 = {"feed_forward_length": "n_inner", "attention.layer_norm_epsilon": "layer_norm_epsilon"}
_LLAMA = {
    "feed_forward_length": "intermediate_size",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_SAID_ELSEWHERE = {
    *("vocab_size", "attention.value_length", "expert_shared_feed_forward_length"),
    *("rope.scaling.original_context_length", "rope.scaling.finetuned", "pooling_type"),
}
"""Keys that the tensors' shapes repeat, or that play no part in generating text with the kinds of RoPE read here."""


def settings_of(architecture: str) -> dict[str, str]:
    """From each key of the metadata to its field in the config, for GPT-2 and for models like Llama."""
    return _COMMON | (_GPT2 if architecture == "gpt2" else _LLAMA)


class _Metadata(dict[str, Any]):
    """A file's metadata. It notes which keys were asked for, since any other may change the model."""

    def __init__(self, file: GgufFile) -> None:
        super().__init__(file.lengths | file.arrays | file.metadata)
        self["tokenizer.ggml.tokens"] = file.tensors[EMBEDDING].shape[0]
        self.file = file
        self._asked = {f"{file.architecture}.{key}" for key in _SAID_ELSEWHERE}

    def __getitem__(self, key: str) -> Any:
        self._asked.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._asked.add(key)
        return super().get(key, default)

    def setting(self, key: str) -> Any:
        return self[f"{self.file.architecture}.{key}"]

    def optional(self, key: str, default: Any = None) -> Any:
        return self.get(f"{self.file.architecture}.{key}", default)

    def unread(self) -> list[str]:
        """The keys that are set, and may change the model, but that nothing has asked for."""
        own = f"{self.file.architecture}."
        stated = {key for key, value in self.items() if key.startswith(own) and (value or value is False)}
        return sorted(stated - self._asked)


def config_of(file: GgufFile) -> Any:
    """Raises ``NotRun``, with how to name a config, if the file does not say all that transformers needs."""
    describe = _DESCRIBED_HERE.get(file.architecture)
    if describe is None and file.architecture in GGUF_CONFIG_ARCHS:
        describe = _by_transformers
    if describe is None:
        raise NotRun(f"a {file.architecture} file does not tell its model's whole config. {NAME_THE_CONFIG}")
    try:
        metadata = _Metadata(file)
        fields = describe(metadata) | {"tie_word_embeddings": False, "bos_token_id": None, "eos_token_id": None}
        config = transformers.AutoConfig.for_model(**copy.deepcopy(fields) | {"pad_token_id": None})
    except NotRun:
        raise
    except Exception as error:  # transformers has its own classes of error for a field of the wrong type
        raise NotRun(f"{file.path.name} does not describe a whole model ({first_line(error)})") from error
    if unread := metadata.unread():
        raise NotRun(f"inferdiff does not know which field of a config {unread[0]} stands for. {NAME_THE_CONFIG}")
    return config


def _by_transformers(metadata: _Metadata) -> dict[str, Any]:
    fields: dict[str, Any] = get_gguf_config(metadata, tuple(metadata.file.tensors))
    if sections := metadata.optional("rope.dimension_sections"):  # transformers drops an empty one, but needs three
        fields["rope_parameters"]["mrope_section"] = sections[:3]
    if recurrent := metadata.optional("attention.recurrent_layers"):
        kinds = ["linear_attention" if is_recurrent else "full_attention" for is_recurrent in recurrent]
        fields["layer_types"] = kinds[: fields["num_hidden_layers"]]
    return fields


def _plain(metadata: _Metadata) -> dict[str, Any]:
    """The fields of GPT-2, or those that all models like Llama have."""
    architecture = metadata.file.architecture
    stated = {field: metadata.optional(key) for key, field in settings_of(architecture).items()}
    fields = {field: value for field, value in stated.items() if value}
    fields |= {"model_type": architecture, "vocab_size": metadata["tokenizer.ggml.tokens"]}
    if architecture != "gpt2":
        fields.setdefault("num_key_value_heads", fields["num_attention_heads"])
        fields.setdefault("head_dim", fields["hidden_size"] // fields["num_attention_heads"])
        fields["rope_parameters"] = _rope(metadata, fields["head_dim"], fields["max_position_embeddings"])
    return fields


def _llama(metadata: _Metadata) -> dict[str, Any]:
    if not metadata.optional("expert_count"):
        return _plain(metadata)
    experts = {
        "num_local_experts": metadata.setting("expert_count"),
        "num_experts_per_tok": metadata.setting("expert_used_count"),
    }
    return _plain(metadata) | experts | {"model_type": "mixtral", "sliding_window": None}


def _qwen_with_experts(metadata: _Metadata) -> dict[str, Any]:
    """Whether the chosen experts' weights are normalized is built into llama.cpp, as the published models have it."""
    fields = _plain(metadata) | {
        "num_experts": metadata.setting("expert_count"),
        "num_experts_per_tok": metadata.setting("expert_used_count"),
        "moe_intermediate_size": metadata.setting("expert_feed_forward_length"),
    }
    if metadata.file.architecture == "qwen3moe":
        return fields | {"model_type": "qwen3_moe", "norm_topk_prob": True}
    shared = metadata.setting("expert_shared_feed_forward_length")
    return fields | {"model_type": "qwen2_moe", "norm_topk_prob": False, "shared_expert_intermediate_size": shared}


def _gemma3(metadata: _Metadata) -> dict[str, Any]:
    """The pattern of its windows and the scale of its queries are built into llama.cpp."""
    fields = _plain(metadata)
    layers = fields["num_hidden_layers"]
    is_27b = layers == 62
    scalar = fields["hidden_size"] // fields["num_attention_heads"] if is_27b else fields["head_dim"]
    local_rope = {"rope_type": "default", "rope_theta": metadata.optional("rope.freq_base_swa", 1e4)}
    return fields | {
        "model_type": "gemma3_text",
        "sliding_window": metadata.setting("attention.sliding_window"),
        "layer_types": ["sliding_attention" if (layer + 1) % 6 else "full_attention" for layer in range(layers)],
        "rope_parameters": {"full_attention": fields["rope_parameters"], "sliding_attention": local_rope},
        "query_pre_attn_scalar": scalar,
        "final_logit_softcapping": metadata.optional("final_logit_softcapping"),
    }


_DESCRIBED_HERE: dict[str, Callable[[_Metadata], dict[str, Any]]] = {
    "gemma3": _gemma3,
    "gpt2": _plain,
    "llama": _llama,
    "qwen2": _plain,
    "qwen2moe": _qwen_with_experts,
    "qwen3": _plain,
    "qwen3moe": _qwen_with_experts,
}


def _rope(metadata: _Metadata, head: int, context: int) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": metadata.optional("rope.freq_base", 1e4)}
    kind = metadata.optional("rope.scaling.type", "linear")
    factor = metadata.optional("rope.scaling.factor", metadata.optional("rope.scale_linear", 1.0)) or 1.0
    by_frequency = "rope_freqs.weight" in metadata.file.tensors
    by_length = "rope_factors_long.weight" in metadata.file.tensors
    rotates_a_part = metadata.optional("rope.dimension_count", head) != head
    if kind not in ("none", "linear") or rotates_a_part or by_length or (by_frequency and factor != 1):
        raise NotRun(f"inferdiff cannot rebuild this kind of RoPE from a GGUF file. {NAME_THE_CONFIG}")
    if by_frequency:  # long RoPE with one table for all lengths divides each frequency by its own factor
        table = metadata.file.values("rope_freqs.weight").tolist()
        rope |= {"rope_type": "longrope", "short_factor": table, "long_factor": table, "factor": 1.0}
        return rope | {"attention_factor": 1.0, "original_max_position_embeddings": context}
    if kind == "linear" and factor != 1:
        return rope | {"rope_type": "linear", "factor": factor}
    return rope
