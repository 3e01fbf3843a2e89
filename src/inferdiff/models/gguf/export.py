"""Write a checkpoint as a GGUF file.

llama.cpp's own converter is a script that comes with no Python package. So inferdiff writes the commonest layouts
itself, and refuses what it cannot express.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import gguf
import numpy as np
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from inferdiff.core.errors import NotRun
from inferdiff.core.trace import Floats
from inferdiff.models import conversion
from inferdiff.models.classes import config_in
from inferdiff.models.files import ModelFiles
from inferdiff.models.gguf.config import settings_of
from inferdiff.models.gguf.file import FLOAT_TYPES
from inferdiff.models.gguf.vocabulary import write_vocabulary
from inferdiff.models.weights import parameters_of

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gpt2": "gpt2"}
"""The model types that are written here, each with its GGUF architecture."""
_ADVICE = "convert this model with llama.cpp's convert_hf_to_gguf.py and run `inferdiff compare`"
_ASSUMED = {
    "hidden_act": ("silu",),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
}
"""Fields that a GGUF file cannot state, with the values that llama.cpp has built in."""


def to_gguf(files: ModelFiles, dtype: str) -> Path:
    def make(folder: Path) -> None:
        write_gguf(files.folder, folder / "model.gguf", dtype)

    return conversion.derived(files, f"gguf-{dtype}", make, "gguf") / "model.gguf"


def write_gguf(folder: Path, path: Path, dtype: str) -> None:
    config = config_in(folder)
    architecture = ARCHITECTURES[config.model_type]
    for field, known in _ASSUMED.items():
        value = getattr(config, field, known[0])
        if value not in known:
            raise NotRun(f"a GGUF file cannot say {field}={value}")
    writer = gguf.GGUFWriter(path, architecture, use_temp_file=True)
    _write_settings(writer, config, architecture)
    write_vocabulary(writer, folder, config.vocab_size)
    type_names = {float_type: name for name, float_type in FLOAT_TYPES.items()}
    kind = gguf.GGMLQuantizationType[type_names[dtype]]
    [constant] = (constant for constant, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(constant, config.num_hidden_layers)
    for parameter, tensor in parameters_of(folder):
        name = names.get_name(parameter, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise NotRun(f"the GGUF layout of {architecture} has no place for {parameter}")
        values = _arranged(name, tensor.float().numpy(), config)
        if values.ndim == 1 or name == "position_embd.weight":
            writer.add_tensor(name, values)
        else:
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _arranged(name: str, values: Floats, config: Any) -> Floats:
    """A parameter's values in the order of the file's tensor with this name."""
    architecture = ARCHITECTURES[config.model_type]
    if architecture == "gpt2" and name.startswith("blk.") and values.ndim == 2:
        return values.T.copy()
    kind = name.split(".")[-2]
    if architecture == "llama" and kind in ("attn_q", "attn_k"):  # llama.cpp rotates neighbouring values
        heads = config.num_attention_heads if kind == "attn_q" else config.num_key_value_heads
        return values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
    return values


def _write_settings(writer: gguf.GGUFWriter, config: Any, architecture: str) -> None:
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    implied = {"head_dim": head, "n_inner": 4 * config.hidden_size}
    for key, field in settings_of(architecture).items():
        value = getattr(config, field, None) or implied[field]
        add = writer.add_float32 if key.endswith("epsilon") else writer.add_uint32
        add(f"{architecture}.{key}", value)
    if architecture == "gpt2":
        return
    rope = config.rope_parameters
    writer.add_value_length(head)
    writer.add_rope_dimension_count(head)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif rope["rope_type"] == "llama3" and architecture == "llama":
        plain = rope["rope_theta"] ** -(np.arange(0, head, 2) / head)
        scaled = ROPE_INIT_FUNCTIONS["llama3"](config)[0].double().numpy()
        writer.add_tensor("rope_freqs.weight", (plain / scaled).astype(np.float32))
    elif rope["rope_type"] != "default":
        raise NotRun(f"inferdiff does not write {rope['rope_type']} RoPE, so {_ADVICE}")
