"""Seeded random models of real architectures, written as ordinary checkpoints."""

from __future__ import annotations

import hashlib
import string
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, PreTrainedTokenizerFast

from inferdiff.models.tiny_config import VOCABULARY, tiny_config
from inferdiff.resources import FIXTURES

WITH_BPE = "bpe"
"""Not an architecture: a Llama with a real byte-level BPE, in sizes that every quantizer takes."""

_SPREAD = 0.15
"""The standard deviation of the weights. It makes attention far from uniform, so a wrong position or mask shows."""

_BPE_SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 2}
"""K-quants need rows of 256 weights, and AWQ a multiple of 64 rows."""
WITH_HEADS = {
    f"heads{size}": {
        "head_dim": size,
        "num_attention_heads": queries,
        "num_key_value_heads": keys,
        "hidden_size": hidden,
        "num_hidden_layers": 2,
    }
    for size, queries, keys, hidden in ((64, 16, 2, 64), (128, 14, 2, 56), (256, 16, 1, 64))
}
"""Llamas with the head sizes and query groups of real models. GPU kernels pick their tiles by those."""
LLAMAS = {WITH_BPE: _BPE_SIZES} | WITH_HEADS
"""The tiny models that are not named for an architecture."""

_T5_SPREADS = {".q.weight": _SPREAD / 4, "relative_attention_bias.weight": 1.0, "shared.weight": 1.0}
"""T5 leaves the attention scale to its query weights, and scales its output down."""
_SPREADS = dict.fromkeys(("t5", "mt5", "umt5"), _T5_SPREADS)
"""For some models, the parameters that need another spread, by the endings of their names."""
_SPREADS[WITH_BPE] = dict.fromkeys(("_proj.weight", "lm_head.weight"), _SPREAD / 2)  # its rows are four times as long
_SPREADS |= {  # the rows of the output matrix are as long as all heads together
    name: {"o_proj.weight": _SPREAD * 8 / (sizes["head_dim"] * sizes["num_attention_heads"]) ** 0.5}
    for name, sizes in WITH_HEADS.items()
}


def write_tiny(model_type: str, seed: int, folder: Path, **changes: Any) -> None:
    """Write the tiny model of an architecture, with a tokenizer of single characters."""
    tokenizer = _byte_level_tokenizer() if model_type == WITH_BPE else _tokenizer()
    config = tiny_config("llama" if model_type in LLAMAS else model_type)
    config.update(LLAMAS.get(model_type, {}))
    if model_type == WITH_BPE:
        config.update({"vocab_size": len(tokenizer)})
    config.update(changes)
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    if type(config) not in auto._model_mapping:
        raise ValueError("it needs sound or images beside text")
    with torch.device("meta"):
        size = auto.from_config(config).num_parameters()
    if size > 50_000_000:
        raise ValueError(f"its config does not shrink: {size:,} parameters are left")
    model = auto.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "position" in name and not parameter.requires_grad:
                continue  # a table of sines, whose structure the model relies on
            # Norm weights start at a constant, 1 or 0 by architecture, and stay near it.
            centre = 1.0 if parameter.ndim == 1 and bool((parameter == 1).all()) else 0.0
            values = centre + _spread(model_type, name) * _stream(name, seed).standard_normal(tuple(parameter.shape))
            parameter.copy_(torch.as_tensor(values))
        model.eval().generate(torch.tensor([[5, 6, 7]]), max_new_tokens=1, use_cache=False)  # is the config sound?
    model.save_pretrained(folder)
    if type(model.config) not in auto._model_mapping:  # it has kept only the part for text, which no class loads
        config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _spread(model_type: str, parameter: str) -> float:
    for ending, spread in _SPREADS.get(model_type, {}).items():
        if parameter.endswith(ending):
            return spread
    return _SPREAD


def _stream(name: str, seed: int) -> np.random.RandomState:
    # RandomState, because numpy promises that its streams never change; Generator's may.
    digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
    return np.random.RandomState(np.frombuffer(digest, dtype="<u4"))


def _byte_level_tokenizer() -> Any:
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_file=str(FIXTURES / "tiny_tokenizer.json"), **special)


def _tokenizer() -> Any:
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    characters = string.ascii_letters + string.digits + string.punctuation + " \n\t" + "àáâäçèéêëìíîïñòóôöùúûüßæøåœ"
    pieces = [*special.values(), *characters][:VOCABULARY]
    model = tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, [], unk_token="<unk>")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.decoder = tokenizers.decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)
