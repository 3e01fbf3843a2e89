"""Write a checkpoint's tokenizer into a GGUF file."""

from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import Any

import gguf

from inferdiff.models.gguf.file import STAND_IN

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PRE_TOKENIZERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS.replace("DIGITS", r"\p{N}{1,3}"),): "llama-bpe",
    (_WORDS.replace("DIGITS", r"\p{N}"),): "qwen2",
}
"""From the steps that split text to llama.cpp's name for them."""


def write_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    """Write a byte-level BPE whose pre-tokenizer llama.cpp has. Anything else gets a stand-in, marked as such."""
    file = folder / "tokenizer.json"
    tokenizer = json.loads(file.read_bytes()) if file.is_file() else {}
    pre = _PRE_TOKENIZERS.get(_splits(tokenizer.get("pre_tokenizer")))
    if pre is None or "merges" not in tokenizer["model"]:
        writer.add_string(STAND_IN, "inferdiff's own conversion writes only common byte-level BPE tokenizers")
        # llama-cpp-python needs some vocabulary, though the checks feed it ids.
        writer.add_tokenizer_model("llama")
        writer.add_token_list([f"[{token}]" if token != size - 1 else "\n" for token in range(size)])
        return
    entries = {token: (piece, gguf.TokenType.NORMAL) for piece, token in tokenizer["model"]["vocab"].items()}
    for added in tokenizer.get("added_tokens", ()):
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        entries[added["id"]] = added["content"], kind
    padded = [entries.get(token, (f"[PAD{token}]", gguf.TokenType.UNUSED)) for token in range(size)]
    pieces, kinds = zip(*padded, strict=True)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(pieces)
    writer.add_token_types(kinds)
    logging.getLogger("gguf").setLevel(logging.ERROR)
    gguf.SpecialVocab(folder, load_merges=True, n_vocab=size).add_to_gguf(writer, quiet=True)


def copy_with_vocabulary(source: Path, target: Path, folder: Path, size: int) -> None:
    """Copy a GGUF file, with the vocabulary of the checkpoint in ``folder`` in place of its own."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields[gguf.Keys.General.ARCHITECTURE].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "tokenizer.", gguf.Keys.General.ARCHITECTURE)):
            writer.add_key_value(name, field.contents(), *field.types[:2])
    write_vocabulary(writer, folder, size)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _splits(step: dict[str, Any] | None) -> tuple[str, ...]:
    """The steps of a pre-tokenizer, as a key of ``_PRE_TOKENIZERS``. An unknown step is a question mark."""
    if not step:
        return ()
    if step["type"] == "Sequence":
        return tuple(split for part in step["pretokenizers"] for split in _splits(part))
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return ("ByteLevel",) if step.get("use_regex", True) else ()
    if step["type"] == "Split" and step["behavior"] == "Isolated":
        return (step["pattern"].get("Regex", "?"),)
    return ("Digits",) if step["type"] == "Digits" and step["individual_digits"] else ("?",)
