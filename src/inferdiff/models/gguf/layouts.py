"""The model types whose GGUF files inferdiff can read with nothing but their config.

Each has come back unchanged from a round trip through llama.cpp's converter: see ``benchmarks/gguf_architectures.py``.
"""

from __future__ import annotations

from typing import NamedTuple

from inferdiff.models.gguf import rearrangements as undo
from inferdiff.models.gguf.rearrangements import Rearrangement


class Layout(NamedTuple):
    architectures: str
    """What a GGUF file calls the model type. Where that depends on the config, there are several words."""
    rearrangements: tuple[Rearrangement, ...] = ()


_LLAMA = (undo.rope_on_neighbours,)
_GEMMA = (undo.norms_plus_one,)
_QWEN3_5 = (undo.norms_plus_one, undo.tiled_value_heads)

LAYOUTS = {
    "afmoe": Layout("afmoe"),
    "arcee": Layout("arcee", _LLAMA),
    "bamba": Layout("granitehybrid", _LLAMA),
    "beam": Layout("beam"),
    "bloom": Layout("bloom", (undo.attention_by_heads,)),
    "cohere": Layout("command-r"),
    "cohere2": Layout("cohere2"),
    "cohere2_moe": Layout("cohere2moe"),
    "dbrx": Layout("dbrx", (undo.experts_in_one_matrix,)),
    "deepseek_v2": Layout("deepseek2"),
    "deepseek_v3": Layout("deepseek2"),
    "dots1": Layout("dots1"),
    "ernie4_5": Layout("ernie4_5"),
    "ernie4_5_moe": Layout("ernie4_5-moe"),
    "exaone": Layout("llama", _LLAMA),
    "exaone4": Layout("exaone4"),
    "exaone_moe": Layout("exaone-moe"),
    "falcon": Layout("falcon", (undo.attention_by_groups,)),
    "falcon_h1": Layout("falcon-h1", (undo.folded_multipliers,)),
    "falcon_mamba": Layout("mamba"),
    "flint": Layout("flint"),
    "gemma": Layout("gemma", _GEMMA),
    "gemma2": Layout("gemma2", _GEMMA),
    "gemma3_text": Layout("gemma3", _GEMMA),
    "gemma3n_text": Layout("gemma3n", (undo.padded_vocabulary,)),
    "gemma4_text": Layout("gemma4"),
    "gemma4_unified_text": Layout("gemma4"),
    "glm": Layout("chatglm"),
    "glm4": Layout("glm4"),
    "glm4_moe": Layout("glm4moe"),
    "glm4_moe_lite": Layout("deepseek2"),
    "glm_moe_dsa": Layout("glm-dsa"),
    "gpt2": Layout("gpt2", (undo.transposed_layers,)),
    "gpt_bigcode": Layout("starcoder"),
    "gpt_neox": Layout("gptneox", (undo.attention_by_heads,)),
    "gpt_oss": Layout("gpt-oss", (undo.gate_and_up_in_turns, undo.transposed_experts)),
    "granite": Layout("granite", _LLAMA),
    "granite_swa": Layout("granite_swa", _LLAMA),
    "granitemoe": Layout("granitemoe", _LLAMA),
    "granitemoe_swa": Layout("granite_swa", _LLAMA),
    "granitemoehybrid": Layout("granitehybrid granite granitemoe", _LLAMA),
    "granitemoeshared": Layout("granitemoe", _LLAMA),
    "hunyuan_v1_dense": Layout("hunyuan-dense"),
    "hy_v3": Layout("hy_v3"),
    "internlm3": Layout("llama", _LLAMA),
    "iquestcoder": Layout("llama", _LLAMA),
    "jais2": Layout("jais2"),
    "jamba": Layout("jamba"),
    "kolibri1": Layout("kolibri1"),
    "laguna": Layout("laguna"),
    "lfm2": Layout("lfm2"),
    "lfm2_moe": Layout("lfm2moe"),
    "lfm3": Layout("lfm3"),
    "llama": Layout("llama", _LLAMA),
    "llama4_text": Layout("llama4", (undo.transposed_experts,)),
    "mamba": Layout("mamba"),
    "mamba2": Layout("mamba2"),
    "mellum": Layout("mellum"),
    "minicpm3": Layout("minicpm3"),
    "minimax_m2": Layout("minimax-m2"),
    "ministral3": Layout("mistral3", _LLAMA),
    "mistral": Layout("llama mistral3", _LLAMA),
    "mixtral": Layout("llama", _LLAMA),
    "nemotron": Layout("nemotron", _GEMMA),
    "nemotron_h": Layout("nemotron_h nemotron_h_moe", _LLAMA),
    "olmo": Layout("olmo", _LLAMA),
    "olmo2": Layout("olmo2"),
    "olmo3": Layout("olmo2"),
    "olmoe": Layout("olmoe"),
    "param2moe": Layout("glm4moe"),
    "phi": Layout("phi2"),
    "phi3": Layout("phi3"),
    "qwen2": Layout("qwen2"),
    "qwen2_moe": Layout("qwen2moe"),
    "qwen3": Layout("qwen3"),
    "qwen3_5_moe_text": Layout("qwen35moe", _QWEN3_5),
    "qwen3_5_text": Layout("qwen35", _QWEN3_5),
    "qwen3_moe": Layout("qwen3moe"),
    "qwen3_next": Layout("qwen3next", (undo.norms_plus_one, undo.linear_attention_by_heads)),
    "sarvam_mla": Layout("deepseek2"),
    "sarvam_moe": Layout("glm4moe"),
    "seed_oss": Layout("seed_oss"),
    "smollm3": Layout("smollm3", _LLAMA),
    "solar_open": Layout("glm4moe"),
    "stablelm": Layout("stablelm"),
    "starcoder2": Layout("starcoder2"),
    "youtu": Layout("deepseek2"),
}
"""By the type of the model's part for text."""
