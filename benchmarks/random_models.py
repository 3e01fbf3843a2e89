"""Random models of any size for the benchmarks of streaming, written a tensor at a time.

They are Qwen3, dense or with experts, with SmolLM2's tokenizer. Each matrix is exactly representable in FP8, so the
bfloat16 and the FP8 checkpoint of one seed are the same model.
"""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from inferdiff.models.safetensor_files import write_shards
from served_models import Programs

ROPE_BASE = 10_000.0
_HIDDEN = 512
_HEAD = 64
_BLOCK = 128
"""The side of the square of weights that shares a scale in FP8."""
_SHARPNESS = 1.5
"""The size of the norms of queries and keys. At 1, random attention is too flat to depend much on positions."""
_EXPERT_GAIN = 0.15
"""Rounding often flips a tie among so many experts. With this, a flip moves the scores about as far as rounding."""


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    """Of the MLP, or of each expert."""
    experts: int = 0


def write_checkpoint(folder: Path, shape: Shape, *, in_fp8: bool = False) -> None:
    folder.mkdir(parents=True)
    tokenizer = Programs().model("smol")
    for file in tokenizer.iterdir():
        if file.name.startswith(("tokenizer", "special_tokens", "generation_config")):
            shutil.copyfile(file, folder / file.name)
    config = _config(shape, json.loads((tokenizer / "config.json").read_text())["vocab_size"])
    if in_fp8:
        settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [_BLOCK, _BLOCK]}
        config.quantization_config = settings
    config.save_pretrained(folder)
    write_shards(folder, _tensors(shape, config.vocab_size, in_fp8=in_fp8))


def with_half_the_rope_base(folder: Path, target: Path) -> Path:
    """A checkpoint that shares the files of ``folder``."""
    target.mkdir(exist_ok=True)
    for file in folder.iterdir():
        (target / file.name).unlink(missing_ok=True)
        if file.name != "config.json":
            (target / file.name).symlink_to(file)
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] /= 2
    (target / "config.json").write_text(json.dumps(config))
    return target


def write_split_gguf(checkpoint: Path, folder: Path, kind: str) -> Path:
    """Converts and quantizes with llama.cpp's own programs, in three parts or more. Returns the first."""
    programs = Programs().llama_server().parent
    unquantized = folder / "unquantized"
    unquantized.mkdir(parents=True)
    part = f"{sum(file.stat().st_size for file in checkpoint.iterdir()) // 3_000_000 + 1}M"
    convert = [programs / "convert_hf_to_gguf.py", checkpoint, "--outtype", "f16", "--split-max-size", part]
    _run(sys.executable, *convert, "--outfile", unquantized / "model.gguf")
    _run(programs / "llama-quantize", "--keep-split", min(unquantized.iterdir()), folder / "model.gguf", kind, 1)
    shutil.rmtree(unquantized)
    return min(folder.glob("*.gguf"))


def _run(*command: object) -> None:
    run = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace", check=False)
    if run.returncode:
        raise SystemExit(f"{command[0]} failed:\n{run.stderr[-2000:]}")


def _config(shape: Shape, vocabulary: int) -> transformers.PreTrainedConfig:
    fields = {
        "vocab_size": vocabulary,
        "hidden_size": _HIDDEN,
        "intermediate_size": shape.width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": _HIDDEN // _HEAD,
        "num_key_value_heads": _HIDDEN // _HEAD,
        "head_dim": _HEAD,
        "max_position_embeddings": 8192,
        "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_BASE},
        "bos_token_id": 1,
        "eos_token_id": 2,
        "dtype": "bfloat16",
    }
    if not shape.experts:
        return transformers.AutoConfig.for_model("qwen3", architectures=["Qwen3ForCausalLM"], **fields)
    fields |= {"num_experts": shape.experts, "num_experts_per_tok": 2, "moe_intermediate_size": shape.width}
    return transformers.AutoConfig.for_model(
        "qwen3_moe", architectures=["Qwen3MoeForCausalLM"], norm_topk_prob=True, **fields
    )


def _tensors(shape: Shape, vocabulary: int, *, in_fp8: bool) -> Iterator[tuple[str, torch.Tensor]]:
    generator = torch.Generator().manual_seed(0)

    def random(rows: int, columns: int, spread: float) -> torch.Tensor:
        return torch.randn(rows, columns, generator=generator).mul_(spread)

    def matrix(name: str, rows: int, columns: int, gain: float = 1.0) -> Iterator[tuple[str, torch.Tensor]]:
        scale = 2.0**-12
        levels = random(rows, columns, gain / columns**0.5 / scale).clamp_(-448, 448).to(torch.float8_e4m3fn)
        if in_fp8:
            yield f"{name}.weight", levels
            yield f"{name}.weight_scale_inv", torch.full((rows // _BLOCK, columns // _BLOCK), scale)
        else:
            yield f"{name}.weight", levels.bfloat16().mul_(scale)

    def norm(name: str, size: int = _HIDDEN, value: float = 1.0) -> tuple[str, torch.Tensor]:
        return f"{name}.weight", torch.full((size,), value, dtype=torch.bfloat16)

    yield "model.embed_tokens.weight", random(vocabulary, _HIDDEN, 1.0).bfloat16()
    for layer in (f"model.layers.{number}" for number in range(shape.layers)):
        yield norm(f"{layer}.input_layernorm")
        yield norm(f"{layer}.post_attention_layernorm")
        for kind in "qk":
            yield norm(f"{layer}.self_attn.{kind}_norm", _HEAD, _SHARPNESS)
        for kind in "qkvo":
            yield from matrix(f"{layer}.self_attn.{kind}_proj", _HIDDEN, _HIDDEN, 0.5 if kind == "o" else 1.0)
        if shape.experts:
            yield f"{layer}.mlp.gate.weight", random(shape.experts, _HIDDEN, 2 / _HIDDEN**0.5).bfloat16()
        for mlp in [f"{layer}.mlp.experts.{expert}" for expert in range(shape.experts)] or [f"{layer}.mlp"]:
            yield from matrix(f"{mlp}.gate_proj", shape.width, _HIDDEN)
            yield from matrix(f"{mlp}.up_proj", shape.width, _HIDDEN)
            yield from matrix(f"{mlp}.down_proj", _HIDDEN, shape.width, _EXPERT_GAIN if shape.experts else 0.5)
    yield norm("model.norm")
    yield "lm_head.weight", random(vocabulary, _HIDDEN, 3 / _HIDDEN**0.5).bfloat16()
