"""The tensors in a folder's safetensors files, read and written one at a time."""

from __future__ import annotations

import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from inferdiff.core.errors import UsageError, first_line
from inferdiff.models.json_files import read_config

_SHARD_BYTES = 200_000_000


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers loads. Mistral's own format and an adapter may lie beside them, with other names."""
    single = folder / "model.safetensors"
    if single.is_file():
        return [single]
    listed = read_config(folder / "model.safetensors.index.json").get("weight_map")
    every = sorted(folder.glob("*.safetensors"))
    if isinstance(listed, dict):
        names = set(map(str, listed.values()))
        return [path for path in every if path.name in names]
    return [path for path in every if not path.name.startswith(("consolidated", "adapter"))]


class TensorFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def files(self) -> dict[str, Path]:
        """Where each stored tensor is."""
        files: dict[str, Path] = {}
        for path in weight_files(self.folder):
            try:
                with safe_open(path, framework="pt") as tensors:
                    files |= dict.fromkeys(tensors.keys(), path)
            except SafetensorError as error:
                raise UsageError(f"{path} is cut off or damaged ({first_line(error)}).") from error
        return files

    def dtype_of(self, key: str) -> str:
        """A tensor's dtype as safetensors names it, without reading the tensor."""
        with safe_open(self.files[key], framework="pt") as tensors:
            return str(tensors.get_slice(key).get_dtype())

    def tensor(self, key: str) -> Any:
        with safe_open(self.files[key], framework="pt") as tensors:
            return tensors.get_tensor(key)


def write_shards(folder: Path, tensors: Iterable[tuple[str, Any]]) -> None:
    """Write tensors as the shards of a transformers checkpoint. No more than one shard is in memory."""
    from safetensors.torch import save_file

    places: dict[str, str] = {}
    waiting: dict[str, Any] = {}

    def flush() -> None:
        file = f"model-{len(set(places.values())) + 1:05}.safetensors"
        save_file(waiting, folder / file, {"format": "pt"})
        places.update(dict.fromkeys(waiting, file))
        waiting.clear()

    for name, tensor in tensors:
        waiting[name] = tensor.contiguous()
        del tensor
        if sum(pending.nbytes for pending in waiting.values()) > _SHARD_BYTES:
            flush()
    if waiting:
        flush()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
