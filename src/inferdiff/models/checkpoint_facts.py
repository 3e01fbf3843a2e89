"""The metadata of a transformers checkpoint, as converted files are compared with them."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from inferdiff.models import facts, generation, rope
from inferdiff.models.classes import config_in
from inferdiff.models.facts import Fact, Facts
from inferdiff.models.json_files import read_config

_ARITHMETIC = re.compile(
    r"(^|_)(act|activation|softcapping|scale|scaling|scalar|multiplier|clip|topk|n_group|experts_per_tok)(_|$)"
)
"""Words in the names of the other fields that change the scores, and that no tensor's shape betrays."""
_PLACEHOLDER = re.compile(r"(image|video|audio)_token_(id|index)")


def checkpoint_facts(folder: Path, tokenizer: Any = None) -> Facts:
    """The facts of a checkpoint.

    Converters take the special tokens from the ``tokenizer`` or from a config, and may drop ids that the first lacks.
    """
    try:
        config = config_in(folder)
    except (OSError, ValueError):  # a tokenizer alone
        return {}
    placeholders = {value for name, value in vars(config).items() if _PLACEHOLDER.fullmatch(name)}
    if not config.is_encoder_decoder:
        config = config.get_text_config(decoder=True)
    known = {facts.KIND: facts.kind(config.is_encoder_decoder, "is_encoder_decoder")}
    for name, fields in facts.CONFIG_FIELDS.items():
        set_fields = [field for field in fields.split() if getattr(config, field, None)]
        if set_fields:
            known[name] = Fact(getattr(config, set_fields[0]), set_fields[0])
    if tokenizer is not None and facts.VOCABULARY in known:
        size = known[facts.VOCABULARY]
        added = tokenizer.added_tokens_decoder.keys() - placeholders
        used = max(tokenizer.vocab_size - 1, *added, 0) + 1
        known[facts.VOCABULARY] = replace(size, also=range(used, size.value))
    known |= _rope_facts(config)
    if "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"]):
        window = getattr(config, "sliding_window", None)
        context = getattr(config, "max_position_embeddings", 0)
        never_crossed = (None,) if window and 0 < context <= window else ()
        known[facts.WINDOW] = Fact(window or None, "sliding_window", also=never_crossed)
    settings = read_config(folder / generation.FILE)
    for name, role in ((facts.BOS, "bos"), (facts.EOS, "eos")):
        field = f"{role}_token_id"
        named = (getattr(config, field, None), settings.get(field), getattr(tokenizer, field, None))
        if ids := [token for value in named for token in generation.ids_in(value)]:
            known[name] = Fact(ids[0], field, also=tuple(ids[1:]))
    return known | {facts.END_TOKENS: _end_tokens(config, settings)}


def arithmetic_of_both(original: Path, candidate: Path) -> dict[str, tuple[Fact, Fact]]:
    """Both configs' fields that change the arithmetic, such as the activation. Quantization can hide a wrong one."""
    expected = config_in(original).get_text_config(decoder=True).to_dict()
    actual = config_in(candidate).get_text_config(decoder=True).to_dict()
    pairs = {}
    for field, value in expected.items():
        is_arithmetic = _ARITHMETIC.search(field) and "dropout" not in field and "rope" not in field
        if is_arithmetic and field in actual and not isinstance(value, dict | list | tuple):
            pairs[f"config field {field}"] = Fact(value, field), Fact(actual[field], field)
    return pairs


def ends_of_generate(folder: Path) -> Fact:
    """Where ``generate`` stops. Once there is a generation_config.json, transformers reads no id from the config."""
    config = config_in(folder)
    settings = read_config(folder / generation.FILE)
    if (folder / generation.FILE).is_file():
        settings = {"eos_token_id": None} | settings
    return _end_tokens(config if config.is_encoder_decoder else config.get_text_config(decoder=True), settings)


def _end_tokens(config: Any, settings: dict[str, Any]) -> Fact:
    """The end tokens as converters read them: from the generation settings, or else the config.

    An id past the vocabulary is never generated.
    """
    field = "eos_token_id"
    file = generation.FILE if field in settings else "config.json"
    named = settings.get(field, getattr(config, field, None))
    size = getattr(config, "decoder_vocab_size", None) or getattr(config, "vocab_size", None)
    tokens = frozenset(token for token in generation.ids_in(named) if not size or 0 <= token < size)
    return Fact(tokens, f"{file}: {field}")


def _rope_facts(config: Any) -> Facts:
    stated = getattr(config, "rope_parameters", None) or {}
    if "rope_type" in stated:
        base = Fact(float(stated["rope_theta"]), "rope_theta")
        return {facts.ROPE_BASE: base} | rope.scaling_facts(stated, config)
    # Each type of layer has its own, and converted files state the scaling of the global layers.
    of_global_layers = stated.get("full_attention") or {}
    if of_global_layers.get("rope_type") not in ("linear", "yarn"):
        return {}
    return rope.scaling_facts(of_global_layers, config)
