"""The models that the benchmarks of launch commands serve. Each is made once, and kept in the cache.

    python benchmarks/served_models.py NAME... [--llama-server PROGRAM]      # prints their paths

A name is a family and a format, such as `speaker-Q8_0` or `smol-moe-Q4_K_M`. A family alone is its checkpoint.

    smol       SmolLM2-135M-Instruct
    distilgpt2 the weakest model that is a real language model
    speaker    a Llama of two million parameters, trained here in a few minutes (see small_speaker.py)
    *-moe      the same model, with each MLP copied into slightly different experts behind a random router
"""

from __future__ import annotations

import argparse
import functools
import subprocess
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from inferdiff import cache
from inferdiff.engines.registry import RECIPES
from inferdiff.worker import environments

_ON_THE_HUB = {"smol": "HuggingFaceTB/SmolLM2-135M-Instruct", "distilgpt2": "distilbert/distilgpt2"}
_FOLDER = "models/served-1"
"""Raise the number after a change to how a model is made."""
_EXPERTS = 4
_EXPERTS_USED = 2
_SPREAD = 0.1
"""Of an expert's weights around the MLP's, as a share of their standard deviation."""
_MLP = ("ffn_gate", "ffn_up", "ffn_down")


@dataclass(frozen=True)
class Programs:
    """The pinned engines, each set up when it is first asked for."""

    other_llama_server: Path | None = None

    def llama_server(self) -> Path:
        return self.other_llama_server or _pinned("llamacpp").with_name("llama-server")

    def vllm(self) -> Path:
        return _pinned("vllm").with_name("vllm")

    def model(self, name: str) -> Path:
        family, _, kind = name.rpartition("-")
        if not family:
            return _checkpoint(name)
        return cache.entry(f"{_FOLDER}-{name}", functools.partial(self._write, family, kind)) / f"{name}.gguf"

    def _write(self, family: str, kind: str, folder: Path) -> None:
        target = folder / f"{family}-{kind}.gguf"
        if kind != "F32":
            quantize = self.llama_server().with_name("llama-quantize")
            subprocess.run([quantize, self.model(f"{family}-F32"), target, kind, "1"], check=True, capture_output=True)
        elif family.endswith("-moe"):
            _write_with_experts(self.model(f"{family.removesuffix('-moe')}-F32"), target)
        else:
            from inferdiff.models.gguf.export import write_gguf

            write_gguf(_checkpoint(family), target, "float32")


def add_program_flag(parser: argparse.ArgumentParser) -> None:
    text = "another build than the pinned one, with llama-quantize beside it. Planted faults need the pinned release."
    parser.add_argument("--llama-server", type=Path, metavar="PROGRAM", help=text)


@functools.cache
def _pinned(name: str) -> Path:
    return environments.set_up(name, RECIPES[name])


def _checkpoint(family: str) -> Path:
    if family in _ON_THE_HUB:
        import huggingface_hub

        patterns = ["*.json", "*.txt", "model.safetensors"]
        name = _ON_THE_HUB[family]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    if family == "speaker":
        return cache.entry(f"{_FOLDER}-speaker", _train_speaker)
    raise SystemExit(f"No family of models is named {family}. There are smol, distilgpt2 and speaker.")


def _train_speaker(folder: Path) -> None:
    import small_speaker

    small_speaker.write(folder)


def _write_with_experts(dense: Path, target: Path) -> None:
    reader = gguf.GGUFReader(dense)
    writer = gguf.GGUFWriter(target, "llama", use_temp_file=True)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    writer.add_expert_count(_EXPERTS)
    writer.add_expert_used_count(_EXPERTS_USED)
    random = np.random.default_rng(0)
    for tensor in reader.tensors:
        block, _, part = tensor.name.removesuffix(".weight").rpartition(".")
        values = np.asarray(tensor.data, np.float32)
        if part not in _MLP:
            writer.add_tensor(tensor.name, values)
            continue
        noise = random.standard_normal((_EXPERTS, *values.shape), np.float32)
        writer.add_tensor(f"{block}.{part}_exps.weight", values + _SPREAD * values.std() * noise)
        if part == "ffn_gate":
            width = values.shape[1]
            router = random.standard_normal((_EXPERTS, width), np.float32) / width**0.5
            writer.add_tensor(f"{block}.ffn_gate_inp.weight", router)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", metavar="NAME")
    add_program_flag(parser)
    given = parser.parse_args()
    for name in given.names:
        print(Programs(given.llama_server).model(name), flush=True)


if __name__ == "__main__":
    main()
