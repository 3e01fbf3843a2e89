"""What finished passes leave until the judge asks for their scores: hidden states, which are far smaller."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from inferdiff import cache
from inferdiff.core.errors import first_line
from inferdiff.core.scratch import Scratch


@dataclass(frozen=True)
class Output:
    """One pass up to the output layer. Its tensors are on the CPU."""

    bodies: list[Any]
    """What each module that holds layers has returned, in order."""
    router_scores: list[torch.Tensor]
    routes: list[torch.Tensor]
    failure: str | None = None

    @classmethod
    def failed(cls, reason: object) -> Output:
        return cls([], [], [], str(reason))

    @property
    def size(self) -> int:
        leaves = tree_leaves([self.bodies, self.router_scores, self.routes])
        return sum(leaf.nbytes for leaf in leaves if torch.is_tensor(leaf))


class KeptOutputs:
    """Holds so many bytes of outputs in memory, and the rest in scratch files."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._size = 0
        self._outputs: dict[Hashable, Output | Path] = {}
        self._scratch: Scratch | None = None
        self._numbers = itertools.count()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._outputs

    def __getitem__(self, key: Hashable) -> Output:
        kept = self._outputs[key]
        output: Output = torch.load(kept, weights_only=False) if isinstance(kept, Path) else kept  # our own file
        return output

    def __setitem__(self, key: Hashable, output: Output) -> None:
        if self._size + output.size <= self._room:
            self._size += output.size
            self._outputs[key] = output
            return
        try:
            self._outputs[key] = self._written(output)
        except (OSError, RuntimeError) as error:
            reason = f"the reference cannot keep its outputs in {cache.root()}: {first_line(error)}"
            self._outputs[key] = Output.failed(reason)

    def clear(self) -> None:
        self._outputs.clear()
        self._size = 0
        if self._scratch:
            self._scratch.remove()
        self._scratch = None

    def _written(self, output: Output) -> Path:
        if self._scratch is None:
            cache.root().mkdir(parents=True, exist_ok=True)
            self._scratch = Scratch(cache.root())  # the system's folder for temporary files may be in memory
        file = self._scratch.path / f"{next(self._numbers)}.pt"
        torch.save(output, file)
        return file
