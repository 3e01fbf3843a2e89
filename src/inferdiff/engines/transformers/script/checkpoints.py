"""How a script gets the files of its model. Scripts include the source of these functions."""

from __future__ import annotations

import atexit
import shutil
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub
import tokenizers
import torch
import transformers

from inferdiff.models.tiny import _stream


def built(name: str, tiny: dict[str, Any], characters: str | None) -> str:
    """A folder with the model ``tiny:<model_type>``. Any other name is a checkpoint already."""
    if not name.startswith("tiny:"):
        return name
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    save_tiny(name.removeprefix("tiny:"), tiny, folder)
    if characters is not None:
        _save_tokenizer(characters or "".join(map(chr, range(0x4E00, 0x4E00 + tiny["vocabulary"] - 4))), folder)
    return folder


def save_tiny(model_type: str, tiny: dict[str, Any], folder: str) -> None:
    """Saves a small model with seeded random weights. Another type than the finding's gets plain small sizes."""
    sizes = {"vocab_size": tiny["vocabulary"], "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
    if model_type != tiny["type"] and transformers.AutoConfig.for_model(model_type).is_encoder_decoder:
        sizes |= {"num_decoder_layers": 2, "decoder_start_token_id": 1}
    config = transformers.AutoConfig.for_model(model_type, **tiny["config"] if model_type == tiny["type"] else sizes)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    model = auto.from_config(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        if name not in tiny["kept"]:  # those are tables, not weights
            usual = float(weight.ndim == 1 and (weight == 1).all()), tiny["spread"]
            centre, spread = next((scale for end, scale in tiny["scales"].items() if f".{name}".endswith(end)), usual)
            noise = _stream(name, tiny["seed"]).standard_normal(tuple(weight.shape))
            weight.copy_(torch.as_tensor(centre + spread * noise))
    model.save_pretrained(folder)


def _save_tokenizer(characters: str, folder: str) -> None:
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    pieces = {piece: at for at, piece in enumerate([*special.values(), *characters])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, [], unk_token="<unk>"))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)


def tokenizer_folder(checkpoint: str) -> Path:
    if Path(checkpoint).is_dir():
        return Path(checkpoint)
    return Path(huggingface_hub.snapshot_download(checkpoint, allow_patterns=["*.json", "*.txt", "*.model"]))
