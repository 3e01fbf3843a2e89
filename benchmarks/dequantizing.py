"""The memory that preparing a quantized reference takes, on a random Llama of a billion parameters.

python benchmarks/dequantizing.py FOLDER. It needs `inferdiff worker llamacpp`, and 15 GB in that folder.
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from pathlib import Path

_SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 32000}
_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}


def write(folder: Path) -> None:
    """Writes the original and its two quantizations."""
    import torch
    import transformers

    from inferdiff.engines.registry import maker_of
    from inferdiff.models.files import resolve
    from inferdiff.models.schemes import parse_scheme

    config = transformers.AutoConfig.for_model("llama", **_SIZES, **_HEADS)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "original")
    for name in ("q4_0", "w4a16"):
        scheme = parse_scheme(name)
        quantized = maker_of(scheme).quantize(resolve(str(folder / "original"), folder), scheme, "cpu", None)
        (folder / name).symlink_to(quantized.path)


def prepare(model: Path) -> None:
    """Loads this model as a server's reference, where there is no memory to spare for a second copy."""
    from inferdiff.engines.registry import owner_of
    from inferdiff.models.files import resolve
    from inferdiff.models.kinds import Name
    from inferdiff.reference.truth import TransformersReference

    artifact = owner_of(str(model)).open(Name(str(model)), lambda name: resolve(name, model))
    dtype = "bfloat16" if model.is_dir() else "float32"
    TransformersReference(artifact.dequantized(dtype), "cpu", dtype, resident_truth=False)


def main(folder: Path) -> None:
    variables = os.environ | {"INFERDIFF_CACHE": str(folder / "cache")}
    if not (folder / "w4a16").exists():
        (folder / "cache").mkdir(parents=True, exist_ok=True)
        from inferdiff import cache

        (folder / "cache/workers").symlink_to(cache.root() / "workers")
        subprocess.run([sys.executable, __file__, "--write", folder], env=variables, check=True)
    allowed = (folder / "original/model.safetensors").stat().st_size + 1e9
    for name in ("q4_0", "w4a16"):
        start = time.monotonic()
        child = subprocess.Popen([sys.executable, __file__, "--prepare", folder / name], env=variables)
        _, status, usage = os.wait4(child.pid, 0)
        peak = usage.ru_maxrss * 1024
        outcome = (
            "failed" if status else f"{peak / allowed:.2f} of its 16-bit weights plus 1 GB ({allowed / 1e9:.2f} GB)"
        )
        print(f"{name}: a peak of {peak / 1e9:.2f} GB in {time.monotonic() - start:.0f} s, {outcome}")


if __name__ == "__main__":
    # Each step runs in a process of its own, so that its peak memory is its own.
    steps = {"--write": write, "--prepare": prepare}
    step = steps.get(sys.argv[1], main)
    step(Path(sys.argv[-1]).absolute())
