"""The reference's slow passes, kept on disk so that another engine or a later run does not pay for them again."""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
import sys
import time
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from inferdiff import cache

_WORTH = 80_000_000
"""A pass is kept only if it gave fewer bytes than this in a second. Otherwise the disk would save little."""

Arrays = Sequence[Any]


class StoredPasses:
    def __init__(self, folder: Path, most_bytes: int, identity: str) -> None:
        self._folder = folder
        self._most_bytes = most_bytes
        self._identity = identity

    def kept(self, key: object, compute: Callable[[], Arrays]) -> Arrays:
        """The arrays stored under ``key``, or else those of ``compute``. A bad file only costs the pass."""
        digest = hashlib.sha256(repr((self._identity, key)).encode()).hexdigest()
        file = self._folder / f"{digest[:32]}.npz"
        with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), file.open("rb") as opened:
            stored = [*np.load(opened).values()]
            file.touch()
            return stored
        start = time.monotonic()
        computed = compute()
        seconds = time.monotonic() - start
        if sum(array.nbytes for array in computed) <= min(self._most_bytes, _WORTH * seconds):
            with contextlib.suppress(OSError):
                self._write(file, computed)
                self._remove_the_oldest()
        return computed

    def _write(self, file: Path, arrays: Arrays) -> None:
        self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        draft = file.with_suffix(f".{os.getpid()}.npz")
        np.savez(draft, *arrays)
        draft.replace(file)

    def _remove_the_oldest(self) -> None:
        """Keep the folder within its size, by removing the files that were used longest ago."""
        statuses = {file: file.stat() for file in self._folder.glob("*.npz")}
        total = 0
        for file in sorted(statuses, key=lambda file: -statuses[file].st_mtime_ns):
            total += statuses[file].st_size
            if total > self._most_bytes:
                file.unlink()


def identity_of(model: Any, probe: Arrays) -> str:
    """A hash of all that a pass depends on but its input. ``probe`` is one pass, and covers what nobody thought of."""
    package = Path(__file__).parents[1]
    device = model.device
    code = [*package.glob("reference/*.py"), *package.glob("engines/transformers/*.py")]
    code.append(Path(str(sys.modules[type(model).__module__].__file__)))
    facts = [
        torch.__version__,
        transformers.__version__,
        torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine(),
        model.config.to_json_string(use_diff=False),
        *(int(_checksum(tensor)) for tensor in (*model.parameters(), *model.buffers()) if tensor.numel()),
        *(hashlib.sha256(array.tobytes()).hexdigest() for array in probe),
    ]
    return cache.fingerprint(repr(facts), code)


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """A checksum that is made on the tensor's own device, and that swapping two rows changes."""
    rows = torch.atleast_2d(tensor).flatten(0, -2).contiguous()
    words = rows.view(torch.int16 if rows.itemsize > 1 else torch.uint8)
    sums = torch.cat([part.sum(dim=-1, dtype=torch.int32) for part in words.split(1024)]).long()
    return (sums * torch.arange(1, len(sums) + 1, device=sums.device)).sum()
