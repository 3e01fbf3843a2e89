"""The weights of a streamed model that are loaded at one moment, and the tensors that stand for all others."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from inferdiff.core.errors import NotRun
from inferdiff.models.weight_source import ALL_ROWS, WeightSource
from inferdiff.reference.layout import Layout, Room
from inferdiff.reference.lockstep import Stop, torch_as_usual, wait_at

_ROWS_AT_ONCE = 4_000_000
"""A table of the vocabulary is read in pieces of so many weights."""


class WeightStore:
    """Holds one layer, and one of its experts or all. Loading the next drops them."""

    def __init__(self, source: WeightSource, layout: Layout, room: Room, device: str) -> None:
        self.source = source
        self.layout = layout
        self.room = room
        self.device = device
        self.bytes_read = 0.0
        self._layer_names = list(layout.layers)
        self._loaded_layer: str | None = None
        self._loaded_expert: Stop | None = None
        self._of_the_layer: dict[object, torch.Tensor] = {}
        self._of_the_expert: dict[object, torch.Tensor] = {}

    def __deepcopy__(self, memo: object) -> WeightStore:
        return self  # a twin of the model reads the same weights

    def drop(self) -> None:
        self._loaded_layer = self._loaded_expert = None
        self._of_the_layer = {}
        self._of_the_expert = {}

    def layer(self, layer: str, wide: torch.dtype | None) -> dict[str, torch.Tensor]:
        """A layer's weights without its experts, when it is that layer's turn. They are ``wide`` if there is room."""
        number = self._layer_names.index(layer)
        wait_at((number,))
        if self._loaded_layer != layer:
            self._turn_to(layer)
            for following in self._layer_names[number + 1 : number + 2]:
                for name in self.layout.layers[following]:
                    self.source.read_ahead(name)
        return {name: self._kept(self._of_the_layer, name, None, wide) for name in self.layout.layers[layer]}

    def expert(self, layer: str, name: str, index: int, wide: torch.dtype | None) -> torch.Tensor:
        """One expert's matrix of a layer that is running."""
        if self.room.keeps_experts:
            return self._kept(self._of_the_layer, name, index, wide)
        owner = name.rpartition(".")[0]
        siblings = [other for other in self.layout.experts[layer] if other.rpartition(".")[0] == owner]
        stop = (self._layer_names.index(layer), self.layout.experts[layer].index(siblings[0]), index)
        if self._loaded_expert != stop:
            wait_at(stop)
        if self._loaded_expert != stop:
            self._loaded_expert = stop
            self._of_the_expert = {}
            if index + 1 < len(self.layout.shapes[name]):
                for sibling in siblings:
                    self.source.read_ahead(sibling, slice(index + 1, index + 2))
        return self._kept(self._of_the_expert, name, index, wide)

    def whole(self, name: str) -> torch.Tensor:
        """A tensor in one piece, for a model that uses it in a way of its own. It stays until the next layer loads."""
        if self.layout.bytes_of([name]) > self.room.cap:
            raise NotRun(f"the model uses all of {name} at once, which does not fit: see --memory")
        return self._kept(self._of_the_layer, name, None, None)

    def rows(self, name: str, ids: torch.Tensor) -> torch.Tensor:
        """The rows of an embedding for these ids. They stay for other calls until the next layer loads."""
        distinct, places = ids.unique(return_inverse=True)
        table = self.layout.shapes[name]
        if len(distinct) and not 0 <= distinct[0] <= distinct[-1] < len(table):
            raise IndexError("index out of range in self")
        rows = [self._kept(self._of_the_layer, name, row, None) for row in distinct.tolist()]
        return torch.stack(rows)[places] if rows else table.new_empty((*ids.shape, table.shape[1]), device=self.device)

    def pieces(self, name: str) -> Iterator[tuple[slice, torch.Tensor]]:
        """The output layer, some tokens at a time. As many pieces as there is room for stay loaded."""
        wait_at((len(self._layer_names),))
        if self._loaded_layer != name:
            self._turn_to(name)
        table = self.layout.shapes[name]
        step = math.ceil(_ROWS_AT_ONCE / table.shape[1])
        for start in range(0, len(table), step):
            rows = slice(start, start + step)
            piece = self._of_the_layer.get(start)
            if piece is None:
                piece = self._read(name, rows)
            if (start + len(piece)) * table.shape[1] * table.itemsize <= self.room.vocabulary:
                self._of_the_layer[start] = piece
            yield rows, piece

    def place_of(self, matrix: torch.Tensor) -> tuple[str, int] | None:
        """The parameter that a matrix belongs to, with the number of its expert or 0, if it is one of these weights."""
        if isinstance(matrix, StoredTensor):
            return matrix.parameter, 0
        for kept in (self._of_the_expert, self._of_the_layer) if matrix.is_contiguous() else ():
            for key, tensor in reversed(kept.items()):
                offset = matrix.data_ptr() - tensor.data_ptr()
                if isinstance(key, tuple) and 0 <= offset < tensor.nbytes and offset % matrix.nbytes == 0:
                    name, index, _ = key
                    return name, offset // matrix.nbytes if index is None else index
        return None

    def _turn_to(self, layer: str) -> None:
        self.drop()
        self._loaded_layer = layer

    def _kept(
        self, kept: dict[object, torch.Tensor], name: str, index: int | None, wide: torch.dtype | None
    ) -> torch.Tensor:
        if not (self.room.keeps_wide and self.layout.shapes[name].is_floating_point()):
            wide = None
        key = name, index, wide
        if key not in kept:
            with torch_as_usual():
                if wide:
                    kept[key] = self._kept(kept, name, index, None).to(wide)
                elif index is None:
                    kept[key] = self._read(name, ALL_ROWS)
                else:
                    kept[key] = self._read(name, slice(index, index + 1))[0]
        return kept[key]

    def _read(self, name: str, rows: slice) -> torch.Tensor:
        like = self.layout.shapes[name]
        with torch_as_usual():
            values = self.source.read(name, rows, self.device).to(self.device, like.dtype)
            self.bytes_read += self.source.stored_bytes(name) * values.numel() / max(1, like.numel())
        return values


class StoredTensor(torch.Tensor):
    """Stands for a parameter that is not loaded. It has its shape, dtype and device, and any operation reads it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    store: WeightStore
    parameter: str
    expert_at: Callable[[int], torch.Tensor] | None
    """Gives one expert's matrix, if this holds those of all."""

    @staticmethod
    def of(store: WeightStore, parameter: str, expert_at: Callable[[int], torch.Tensor] | None = None) -> StoredTensor:
        like = store.layout.shapes[parameter]
        with torch._C.DisableTorchFunction():
            made: StoredTensor = torch.Tensor._make_wrapper_subclass(
                StoredTensor, like.shape, dtype=like.dtype, device=torch.empty(0, device=store.device).device
            )
        made.store = store
        made.parameter = parameter
        made.expert_at = expert_at
        return made

    def loaded(self) -> torch.Tensor:
        return self.store.whole(self.parameter)

    def __getitem__(self, index: Any) -> torch.Tensor:
        is_one = isinstance(index, int) or (torch.is_tensor(index) and index.ndim == 0)
        if self.expert_at and is_one:
            return self.expert_at(int(index))
        return self.loaded()[index]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"StoredTensor({self.parameter})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0] if args else None
        with torch._C.DisableTorchFunction():
            if isinstance(first, StoredTensor) and func is torch.ops.aten.detach.default:
                return StoredTensor.of(first.store, first.parameter, first.expert_at)
            if isinstance(first, StoredTensor) and func is torch.ops.aten.embedding.default:
                return first.store.rows(first.parameter, args[1])
            args, kwargs = tree_map_only(StoredTensor, StoredTensor.loaded, (args, kwargs))
            return func(*args, **(kwargs or {}))
