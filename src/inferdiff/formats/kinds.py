"""Which engine a model's name belongs to."""

from __future__ import annotations

from pathlib import Path

from inferdiff.errors import UsageError

KINDS = "A model is a hub id, a transformers or CTranslate2 folder, a GGUF or GGML file, or tiny:<model_type>"
_ENGINES = {b"GGUF": "llamacpp", b"lmgg": "ctransformers"}


def engine_of(name: str) -> str:
    path = Path(name).expanduser()
    try:
        if name and (path / "model.bin").is_file():
            return "ctranslate2"
        if not path.is_file():
            return "transformers"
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
