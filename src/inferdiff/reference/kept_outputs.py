"""What finished passes leave until the judge asks for their scores: hidden states, which are far smaller."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from inferdiff import cache
from inferdiff.core.errors import first_line
from inferdiff.core.scratch import Scratch


class DecisiveScores(NamedTuple):
    """Of a router's scores, those that the judge looks at. All of them would be far larger than the hidden states."""

    experts: int
    ids: torch.Tensor
    values: torch.Tensor

    @classmethod
    def of(cls, scores: torch.Tensor, chosen: torch.Tensor) -> DecisiveScores:
        """For each token: the chosen experts, the best ones with their runner-up, and the largest score by size."""
        experts = scores.shape[-1]
        best = scores.nan_to_num(-torch.inf).topk(min(chosen.shape[-1] + 1, experts)).indices
        ids = torch.cat([chosen, best, scores.nan_to_num(0, 0, 0).abs().argmax(-1, keepdim=True)], dim=-1)
        if ids.shape[-1] >= experts:
            ids = torch.arange(experts).expand(scores.shape)
        return cls(experts, ids.to(torch.int32), scores.gather(-1, ids))

    def among_all(self) -> torch.Tensor:
        scores = self.values.new_full((len(self.ids), self.experts), -torch.inf)
        return scores.scatter_(-1, self.ids.long(), self.values)


@dataclass(frozen=True)
class Output:
    """One pass up to the output layer. Its tensors are on the CPU."""

    bodies: list[Any]
    """What each module that holds layers has returned, in order."""
    router_scores: list[DecisiveScores]
    routes: list[torch.Tensor]
    router_errors: Sequence[float] = ()
    failure: str | None = None

    @classmethod
    def failed(cls, reason: object) -> Output:
        return cls([], [], [], failure=str(reason))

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
