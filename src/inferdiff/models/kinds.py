"""Which engine a model's name belongs to."""

from __future__ import annotations

import contextlib
import functools
import re
from pathlib import Path

import huggingface_hub

from inferdiff.core.errors import UsageError
from inferdiff.models.packed import quantization_of
from inferdiff.models.urls import address_of, is_url

KINDS = "A model is a hub id, a transformers or CTranslate2 folder, a GGUF or GGML file, a URL, or tiny:<model_type>"
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(?<!\.gguf)(?<!\.bin)")
_HOST_AND_PORT = re.compile(r"(?!tiny:)([^/]*@)?([\w.-]+|\[[0-9a-f:]+\]):\d+([/?].*)?")
_ENGINES = {b"GGUF": "llamacpp", b"lmgg": "ctransformers"}


def engine_of(name: str) -> str:
    if is_url(name):
        address_of(name)  # before any message can repeat a secret in it
        return "server"
    if _HOST_AND_PORT.fullmatch(name) and not Path(name).exists():
        raise UsageError("A server's URL starts with http:// or https://.")
    path = Path(name).expanduser()
    try:
        if name and (path / "model.bin").is_file():
            return "ctranslate2"
        if not path.is_file():
            return "gptqmodel" if _is_packed(name, path) else "transformers"
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise UsageError(f"Cannot read {name}: {error.strerror}.") from error
    if engine := _ENGINES.get(start[:4]):
        return engine
    if not start:
        raise UsageError(f"{name} is empty.")
    if start.startswith(b"version https://git-lfs"):
        raise UsageError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if start[:4] in (b"tjgg", b"fmgg"):
        raise UsageError(f"{name} is in a llama.cpp format from before GGUF. Convert it to GGUF.")
    if (path.parent / "config.json").is_file() and path.suffix.lower() != ".gguf":
        raise UsageError(f"{name} is one file of a model. Name its folder: {path.parent}")
    raise UsageError(f"{name} is neither a GGUF nor a GGML file. {KINDS}.")


def _is_packed(name: str, path: Path) -> bool:
    return (
        quantization_of(path) is not None if path.is_dir() else bool(HUB_ID.fullmatch(name)) and _is_packed_on_hub(name)
    )


@functools.cache
def _is_packed_on_hub(name: str) -> bool:
    with contextlib.suppress(Exception):  # fetching the model itself will say what is wrong
        configs = huggingface_hub.snapshot_download(name, allow_patterns=["config.json", "quantize_config.json"])
        return quantization_of(Path(configs)) is not None
    return False
