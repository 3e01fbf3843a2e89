"""Which tensor of a GGUF file has the name of one of transformers' parameters."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

import gguf

EMBEDDING = "token_embd.weight"
OUTPUT = "output.weight"
_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")
_ANY_LAYER = "{bid}"

_OWN_NAMES = {
    "experts.down_proj": ["ffn_down_exps.weight"],
    "experts.up_proj": ["ffn_up_exps.weight"],
    "experts.down_proj_bias": ["ffn_down_exps.bias"],
    "e_score_correction_bias": ["exp_probs_b.bias", "exp_probs_b"],
    "expert_bias": ["exp_probs_b.bias", "exp_probs_b"],
    "router.weight": ["ffn_gate_inp.weight"],
    "router.scale": ["ffn_gate_inp.scale"],
    "per_expert_scale": ["ffn_down_exps.scale"],
    "shared_mlp.output_linear.weight": ["ffn_down_shexp.weight", "ffn_down.weight"],
    "self_attn.gate_bias": ["attn_gate.bias"],
    "pre_ff_layernorm.weight": ["ffn_norm"],
    "dt_bias": ["ssm_dt.bias"],
    "sinks": ["attn_sinks.weight"],
    "post_operator_norm.weight": ["post_attention_norm.weight"],
    "post_ffn_norm.weight": ["post_ffw_norm.weight"],
}
"""Tensors of a layer, by how a parameter's name ends. The gguf package knows only the names in published checkpoints,
and those after the converter has changed them."""


def layer_of(name: str) -> int | None:
    match = _LAYER.search(name)
    return int(match[0]) if match else None


def role_of(name: str) -> str:
    """A name without its layer's number, which it shares with the same tensor of the other layers."""
    return _LAYER.sub(_ANY_LAYER, name, count=1)


def tensors_for(parameters: Iterable[str], tensors: Collection[str]) -> dict[str, str]:
    """For each parameter, the one of these ``tensors`` that has its name.

    A name may stand for several, as ``post_attention_layernorm`` does. It then gets the one that no other name needs.
    """
    choices = {}
    for parameter in parameters:
        layer = str(layer_of(parameter))
        candidates = (pattern.replace(_ANY_LAYER, layer) for pattern in _candidates(role_of(parameter)))
        choices[parameter] = {name for name in candidates if name in tensors}
    needed = {name for names in choices.values() if len(names) == 1 for name in names}
    left = {parameter: names if len(names) == 1 else names - needed for parameter, names in choices.items()}
    return {parameter: min(names) for parameter, names in left.items() if len(names) == 1}


def _candidates(role: str) -> Iterator[str]:
    """What the tensor is called in one architecture or another."""
    for ending, names in _OWN_NAMES.items():
        if role.endswith(f".{ending}"):
            yield from (f"blk.{_ANY_LAYER}.{name}" for name in names)
    if role.endswith(".embedding_norm.weight"):
        yield "output_norm.weight"
    module, _, leaf = role.rpartition(".")
    key, suffixes = (module, [f".{leaf}"]) if leaf in ("weight", "bias") else (role, ["", ".weight"])
    of_the_text = key.replace("language_model.", "")
    without_its_prefix = of_the_text.partition(".")[2]
    for spelling in (of_the_text, without_its_prefix, f"backbone.{without_its_prefix}"):
        for name in _names_of_the_package().get(spelling, []):
            yield from (name + suffix for suffix in suffixes)


@functools.cache
def _names_of_the_package() -> dict[str, list[str]]:
    """For each module of a checkpoint, its tensors in all architectures."""
    names = defaultdict(list)
    for table in (gguf.TensorNameMap.mappings_cfg, gguf.TensorNameMap.block_mappings_cfg):
        for tensor, modules in table.items():
            for module in modules:
                names[module].append(gguf.TENSOR_NAMES.get(tensor, ""))
    return dict(names)
