"""The folder that llama.cpp's converter is given: links to a checkpoint, with other files where it needs them."""

from __future__ import annotations

import contextlib
import io
import json
from pathlib import Path
from typing import Any

import tokenizers
from transformers import CONFIG_MAPPING, AutoTokenizer

from inferdiff.models.classes import config_in

_TOKENIZER_FILES = ("*token*", "vocab*", "merges.txt", "*.model", "tekken.json", "chat_template.*")
_EMPTY_CONFIG = "config.4.0.0.json"
"""The name has a release of transformers, from which on it reads this file in place of ``config.json``."""
_LOOKED_UP = ("<unk>", "<|endoftext|>", "<|startoftext|>", "<|user|>", "<|observation|>", "[gMASK]")
"""Tokens that the converter expects of some architectures."""
_OLDER_LAYER_TYPES = {"full_attention": "attention", "linear_attention": "mamba"}
"""Under the newer names, the converter takes every layer of a hybrid Granite for Mamba."""
_IDS_OF_GPT2 = """
198 220 628 220 628 198 220 197 220 197 197 220 197 198 220 220 198 220 220 220 198 220 220 220 220 198 220 220 220 220
220 198 8582 248 222 357 11265 8 30325 114 447 235 8582 234 104 37929 357 48101 795 13210 271 1673 36686 515 8 14519 227
12520 99 247 8582 99 247 513 4747 23460 513 20370 23460 2091 23460 20370 23460 24840 23460 2091 20370 513 13 18 513 492
18 513 986 18 28053 252 222 157 252 114 157 252 241 157 253 233 157 252 237 157 253 224 157 252 244 157 252 115 157 252
253 157 253 223 157 252 253 157 252 95 157 252 114 157 252 227 47249 223 5633 22755 239 46349 111 28839 101 18040 32432
98 43291 1485 1415 24309 25465 171 121 252 40103 1421 18604 12466 121 16843 141 231 15166 12466 121 16142 12466 239 141
232 30143 140 111 16142 21169 21727 31583 18849 705 39115 6 33153 15506 63 15931 15931 16317 13896 3228 9805 3548 314
1053 587 705 44040 339 338 612 11 705 2200 345 1654 30 705 44 407 1654 314 1183 787 340 11 705 35 345 588 617 8887 30
775 6 26979 257 6 75 43
"""
"""What GPT-2 makes of the text by whose ids the converter knows a tokenizer. It refuses one that it does not know."""


def prepare(original: Path, folder: Path) -> None:
    """Link the checkpoint's files, and write its config with the fields of transformers 4 as well.

    Without those, an older converter silently loses the RoPE base, and every one fails on some architectures. The
    converter reads ``config.json`` itself only if transformers cannot, which would drop the fields again. So
    transformers is pointed to an empty config, and is told the class of the tokenizer that the real one gives.
    """
    folder.mkdir()
    for file in original.iterdir():
        (folder / file.name).symlink_to(file.absolute())
    config = _as_of_release_4(json.loads(config_in(original).to_json_string(use_diff=False)))
    _write(folder / _EMPTY_CONFIG, {})
    _write(folder / "config.json", config | {"configuration_files": [_EMPTY_CONFIG]})
    file = folder / "tokenizer_config.json"
    settings = json.loads(file.read_bytes()) if file.is_file() else {}
    if "auto_map" not in settings and (name := _tokenizer_class(original)):
        _write(file, settings | {"tokenizer_class": name})


def _tokenizer_class(original: Path) -> str | None:
    try:
        return type(AutoTokenizer.from_pretrained(original, trust_remote_code=False)).__name__
    except Exception:  # the converter may read a tokenizer that transformers cannot
        return None


def lacks_merges(folder: Path) -> bool:
    """Whether its only tokenizer is a BPE without merges, which llama.cpp cannot load."""
    file = folder / "tokenizer.json"
    if not file.is_file() or (folder / "tokenizer.model").is_file():
        return False
    return bool(json.loads(file.read_bytes())["model"].get("merges") == [])


def replace_tokenizer(folder: Path, size: int) -> None:
    """Put in a placeholder of ``size`` tokens that the converter takes, in each of the forms that it reads."""
    for pattern in _TOKENIZER_FILES:
        for file in list(folder.glob(pattern)):
            if file.suffix != ".safetensors":
                file.unlink()
    pieces = [*_LOOKED_UP, *(f"[{token}]" for token in range(len(_LOOKED_UP), size))]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = tokenizers.decoders.Sequence([])  # with byte_fallback, that makes it a Llama's too
    tokenizer.add_tokens(list(_LOOKED_UP))
    ids = [int(token) for token in _IDS_OF_GPT2.split()]
    opening = {"id": "opening", "ids": ids, "tokens": [""] * len(ids)}  # it has no piece for any part of the text
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single="opening $A", special_tokens=[opening])
    tokenizer.save(str(folder / "tokenizer.json"))
    _write(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    with contextlib.suppress(ImportError):  # a converter that needs the package says so itself
        (folder / "tokenizer.model").write_bytes(_smallest_sentencepiece_model())


def _smallest_sentencepiece_model() -> bytes:
    """The converter pads it to the size that the config states."""
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a"]), model_writer=model, model_type="char", vocab_size=5, minloglevel=2
    )
    return model.getvalue()


def _write(file: Path, data: dict[str, Any]) -> None:
    file.unlink(missing_ok=True)  # it may be a link to the user's file
    file.write_text(json.dumps(data))


def _as_of_release_4(config: dict[str, Any]) -> dict[str, Any]:
    """The config with the fields that transformers 4 would have written."""
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = _as_of_release_4(config["text_config"])
    stated = config.get("rope_parameters") or {}
    rope = stated.get("full_attention") or stated
    older = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    if "partial_rotary_factor" in rope:
        older["rotary_pct"] = rope["partial_rotary_factor"]
    if rope.get("rope_type", "default") != "default":
        older["rope_scaling"] = rope
    kind = config.get("model_type")
    if kind == "granitemoehybrid" and config.get("layer_types"):
        older["layer_types"] = [_OLDER_LAYER_TYPES.get(name, name) for name in config["layer_types"]]
    renamed = CONFIG_MAPPING[kind].attribute_map if kind in CONFIG_MAPPING else {}
    of_experts = {old: config[new] for old, new in renamed.items() if new in config and "expert" in old}
    return of_experts | config | older
