"""The metadata of a transformers checkpoint, as converted files are compared with them."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any

import transformers

from inferdiff.models import facts
from inferdiff.models.facts import Fact, Facts

_FIELDS = {
    facts.LAYERS: "num_decoder_layers decoder_layers num_hidden_layers",
    facts.HIDDEN: "hidden_size",
    facts.VOCABULARY: "decoder_vocab_size vocab_size",
    facts.HEADS: "decoder_attention_heads num_attention_heads",
    facts.KV_HEADS: "num_key_value_heads",
    facts.CONTEXT: "max_position_embeddings",
    facts.EPSILON: "rms_norm_eps layer_norm_epsilon layer_norm_eps norm_epsilon",
}


def checkpoint_facts(folder: Path, special_ids: dict[str, int | None]) -> Facts:
    """``special_ids`` has the tokenizer's own ``bos`` and ``eos``. Converters take them from there or from a config."""
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError):  # a tokenizer alone
        return {}
    if not config.is_encoder_decoder:
        config = config.get_text_config(decoder=True)
    found = {facts.KIND: facts.kind(config.is_encoder_decoder, "is_encoder_decoder")}
    for name, fields in _FIELDS.items():
        if field := next((each for each in fields.split() if getattr(config, each, None)), None):
            found[name] = Fact(getattr(config, field), field)
    if "rope_type" in (rope := getattr(config, "rope_parameters", None) or {}):
        found[facts.ROPE_BASE] = Fact(float(rope["rope_theta"]), "rope_theta")
        found[facts.ROPE_SCALING] = Fact(facts.scaling(rope["rope_type"], rope.get("factor")), "rope_parameters")
    if "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"]):
        window, context = getattr(config, "sliding_window", None), getattr(config, "max_position_embeddings", 0)
        never_crossed = (None,) if window and 0 < context <= window else ()
        found[facts.WINDOW] = Fact(window or None, "sliding_window", also=never_crossed)
    generation: dict[str, Any] = {}
    with contextlib.suppress(OSError, ValueError):
        generation = json.loads((folder / "generation_config.json").read_bytes())
    for name, role in ((facts.BOS, "bos"), (facts.EOS, "eos")):
        field = f"{role}_token_id"
        named = (getattr(config, field, None), generation.get(field), special_ids.get(role))
        if ids := [one for each in named if each is not None for one in (each if isinstance(each, list) else [each])]:
            found[name] = Fact(ids[0], field, also=tuple(ids[1:]))
    return found
