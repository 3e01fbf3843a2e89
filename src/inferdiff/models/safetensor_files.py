"""The tensors in a folder's safetensors files, read and written one at a time."""

from __future__ import annotations

import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from inferdiff.core.errors import UsageError, first_line
from inferdiff.core.words import plural, some
from inferdiff.models.file_ranges import FileRange
from inferdiff.models.json_files import read_config
from inferdiff.models.weight_source import ALL_ROWS, span_of

_SHARD_BYTES = 200_000_000
_INDEX = "model.safetensors.index.json"
_LENGTH_BYTES = 8
"""A file starts with the length of its header, in this many bytes."""
_TORCH_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers loads. Mistral's own format and an adapter may lie beside them, with other names."""
    single = folder / "model.safetensors"
    if single.is_file():
        return [single]
    listed = _listed_shards(folder)
    every = sorted(folder.glob("*.safetensors"))
    if listed is not None:
        return [path for path in every if path.name in listed]
    return [path for path in every if not path.name.startswith(("consolidated", "adapter"))]


def has_weights(folder: Path) -> bool:
    """Whether a checkpoint's folder has more than its config and its tokenizer."""
    return bool(weight_files(folder)) or any(folder.glob("pytorch_model*.bin"))


def require_shards(folder: Path) -> None:
    """Raise ``UsageError`` if a file is missing that the index lists."""
    if (folder / "model.safetensors").is_file():
        return
    listed = _listed_shards(folder) or set()
    if missing := sorted(name for name in listed if not (folder / name).is_file()):
        raise UsageError(f"{folder} lacks {plural(len(missing), 'file')} that its {_INDEX} lists: {some(missing)}.")


def _listed_shards(folder: Path) -> set[str] | None:
    listed = read_config(folder / _INDEX).get("weight_map")
    return set(map(str, listed.values())) if isinstance(listed, dict) else None


class _Entry(NamedTuple):
    """What a header says of one tensor."""

    dtype: str
    shape: tuple[int, ...]
    place: FileRange


class TensorFiles:
    """Each header is read once. Tensors are read by their offsets, since the library maps or reads a whole one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def _entries(self) -> dict[str, _Entry]:
        return {key: entry for path in weight_files(self.folder) for key, entry in _header(path).items()}

    @cached_property
    def files(self) -> dict[str, Path]:
        """Where each stored tensor is."""
        return {key: entry.place.path for key, entry in self._entries.items()}

    def dtype_of(self, key: str) -> str:
        """A tensor's dtype as safetensors names it."""
        return self._entries[key].dtype

    def shape_of(self, key: str) -> tuple[int, ...]:
        return self._entries[key].shape

    def range_of(self, key: str, rows: slice = ALL_ROWS) -> FileRange:
        _, shape, whole = self._entries[key]
        if rows == ALL_ROWS or not whole.size:
            return whole
        span = span_of(rows, shape[0])
        row_bytes = whole.size // shape[0]
        return FileRange(whole.path, whole.start + span.start * row_bytes, (span.stop - span.start) * row_bytes)

    def tensor(self, key: str, rows: slice = ALL_ROWS) -> Any:
        import torch

        dtype, shape, _ = self._entries[key]
        place = self.range_of(key, rows)
        kind = getattr(torch, _TORCH_DTYPES.get(dtype, dtype), None)
        if kind is None:
            raise UsageError(f"{key} in {place.path} is stored as {dtype}, which this release of torch lacks.")
        if rows != ALL_ROWS:
            shape = (len(range(shape[0])[rows]), *shape[1:])
        if dtype == "F4":  # the header counts numbers, and torch their pairs
            shape = (*shape[:-1], shape[-1] // 2)
        tensor = torch.empty(shape, dtype=kind, device="cpu")
        if place.size:
            place.read_into(tensor.view(-1).view(torch.uint8).numpy())
        return tensor


def _header(path: Path) -> dict[str, _Entry]:
    try:
        with safe_open(path, framework="np"), path.open("rb") as file:  # the library refuses a header that is wrong
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            header = json.loads(file.read(length))
    except (SafetensorError, OSError) as error:
        raise UsageError(f"{path} is cut off or damaged ({first_line(error)}).") from error
    header.pop("__metadata__", None)
    entries = {}
    for key, about in sorted(header.items()):
        start, end = about["data_offsets"]
        place = FileRange(path, _LENGTH_BYTES + length + start, end - start)
        entries[key] = _Entry(about["dtype"], tuple(about["shape"]), place)
    return entries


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
    (folder / _INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
