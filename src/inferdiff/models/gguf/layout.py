"""How the config and tensors of a checkpoint stand in a GGUF file, for the commonest architectures.

These need neither a converter to be written nor an original to be read, and a wrong arrangement is laid to the file.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gguf

from inferdiff.core.errors import NotRun
from inferdiff.core.trace import Floats

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gpt2": "gpt2"}
"""From a model type to its GGUF architecture, which is also the plainest model type with that layout."""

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


def architecture_named(name: str) -> gguf.MODEL_ARCH | None:
    """The gguf package's constant for an architecture, if it knows the name."""
    for architecture, its_name in gguf.MODEL_ARCH_NAMES.items():
        if its_name == name:
            return architecture
    return None


def settings_of(architecture: str) -> dict[str, str]:
    """From each key of the metadata to its field in the config."""
    return _COMMON | (_GPT2 if architecture == "gpt2" else _LLAMA)


@dataclass(frozen=True)
class Placement:
    """Where one parameter stands in the file, and in what order."""

    name: str
    transposed: bool = False
    heads: int = 0
    """If not zero, each of this many heads has its two halves interleaved, for RoPE on neighbouring values."""

    def to_file(self, values: Floats) -> Floats:
        return self._moved(values, (2, -1))

    def read(self, read: Callable[[str], Floats], original: Any) -> Floats:
        values = read(self.name)
        shape = tuple(original.shape)
        if values.shape != (shape[::-1] if self.transposed else shape):
            raise NotRun(f"{self.name} has the shape {values.shape}, where the model needs {shape}")
        return self._moved(values, (-1, 2))

    def _moved(self, values: Floats, split: tuple[int, int]) -> Floats:
        if self.heads:
            return values.reshape(self.heads, *split, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        return values.T.copy() if self.transposed else values


class Layout:
    """The placement of each parameter, for a model type in ``ARCHITECTURES``."""

    def __init__(self, config: Any) -> None:
        self.architecture = ARCHITECTURES[config.model_type]
        self._config = config
        known = architecture_named(self.architecture)
        assert known is not None
        self._names = gguf.get_tensor_name_map(known, config.num_hidden_layers)

    def place(self, parameter: str) -> Placement:
        name = self._names.get_name(parameter, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise NotRun(f"the GGUF layout of {self.architecture} has no place for {parameter}")
        if self.architecture == "gpt2":
            is_a_conv1d = name.startswith("blk.") and "norm" not in name and name.endswith("weight")
            return Placement(name, transposed=is_a_conv1d)
        if self.architecture != "llama":
            return Placement(name)
        heads = {"attn_q": self._config.num_attention_heads, "attn_k": self._config.num_key_value_heads}
        return Placement(name, heads=heads.get(name.split(".")[-2], 0))
