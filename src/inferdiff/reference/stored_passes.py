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
        self._folder, self._most, self._identity = folder, most_bytes, identity

    def kept(self, key: object, compute: Callable[[], Arrays]) -> Arrays:
        """A file that cannot be read or written only costs the pass."""
        file = self._folder / f"{hashlib.sha256(repr((self._identity, key)).encode()).hexdigest()[:32]}.npz"
        with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), file.open("rb") as opened:
            arrays = [*np.load(opened).values()]
            file.touch()
            return arrays
        start = time.monotonic()
        found = compute()
        if sum(each.nbytes for each in found) <= min(self._most, _WORTH * (time.monotonic() - start)):
            with contextlib.suppress(OSError):
                self._write(file, found)
        return found

    def _write(self, file: Path, arrays: Arrays) -> None:
        self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        np.savez(draft := file.with_suffix(f".{os.getpid()}.npz"), *arrays)
        draft.replace(file)
        room = self._most
        states = {each: each.stat() for each in self._folder.glob("*.npz")}
        for each in sorted(states, key=lambda path: -states[path].st_mtime_ns):
            if (room := room - states[each].st_size) < 0:
                each.unlink()


def identity_of(model: Any, probe: Arrays) -> str:
    """All that a pass depends on but its input. ``probe`` is one pass, and stands for what nobody has thought of."""
    package, device = Path(__file__).parents[1], model.device
    code = [*package.glob("reference/*.py"), *package.glob("engines/transformers/*.py")]
    code.append(Path(str(sys.modules[type(model).__module__].__file__)))
    facts = [
        torch.__version__,
        transformers.__version__,
        torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine(),
        model.config.to_json_string(use_diff=False),
        *(int(_checksum(each)) for each in (*model.parameters(), *model.buffers()) if each.numel()),
        *(hashlib.sha256(each.tobytes()).hexdigest() for each in probe),
    ]
    return cache.fingerprint(repr(facts), code)


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """A checksum that is made on the tensor's own device, and that swapping two rows changes."""
    rows = torch.atleast_2d(tensor).flatten(0, -2).contiguous()
    words = rows.view(torch.int16 if rows.itemsize > 1 else torch.uint8)
    sums = torch.cat([part.sum(dim=-1, dtype=torch.int32) for part in words.split(1024)]).long()
    return (sums * torch.arange(1, len(sums) + 1, device=sums.device)).sum()
