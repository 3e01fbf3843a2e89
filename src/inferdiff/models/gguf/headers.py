"""A GGUF file of which there is only the start: its metadata, its tokenizer and the list of its tensors."""

from __future__ import annotations

import math
import re
import struct
from pathlib import Path
from typing import Any

import gguf

from inferdiff.core.errors import UsageError, first_line
from inferdiff.models.gguf.file import SkippingReader


class _HeaderReader(SkippingReader):
    whole_size = 0

    def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
        for field in fields:
            *_, shape, kind, offset = field.parts
            block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(kind[0])]
            size = math.prod(shape.tolist()) * block_bytes // block
            self.whole_size = max(self.whole_size, int(start_offs) + int(offset[0]) + size)


def with_blank_weights(path: Path, folder: Path) -> Path | None:
    """A stand-in for a model that lacks weights, which every reader opens. It is ``None`` if the model is whole.

    It has the header of each part, and a hole in place of the tensors, which takes no room on the disk.
    """
    split = re.fullmatch(r"(.*)-00001-of-(\d{5})\.gguf", path.name)
    names = [f"{split[1]}-{part:05}-of-{split[2]}.gguf" for part in range(1, int(split[2]) + 1)] if split else []
    parts = [path.with_name(name) for name in names or [path.name]]
    readers = {part: _read(part) for part in parts if part.exists()}
    if len(readers) < len(parts) or all(part.stat().st_size >= reader.whole_size for part, reader in readers.items()):
        return None  # opening it says which part is missing
    for part, reader in readers.items():
        with part.open("rb") as source, (folder / part.name).open("wb") as stand_in:
            stand_in.write(source.read(int(reader.data_offset)))
            stand_in.truncate(max(reader.whole_size, stand_in.tell()))
    return folder / path.name


def _read(path: Path) -> _HeaderReader:
    try:
        return _HeaderReader(path)
    except (OSError, ValueError, IndexError, KeyError, OverflowError, struct.error) as error:
        raise UsageError(f"{path} is damaged, or cut off within its header ({first_line(error)}).") from error
