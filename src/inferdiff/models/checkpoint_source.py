"""A checkpoint of transformers, plain or quantized, as a source of weights."""

from __future__ import annotations

import copy
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from inferdiff.models import generation, weights
from inferdiff.models.file_ranges import FileRange
from inferdiff.models.packed.layout import quantization_of
from inferdiff.models.parameters import Parameters
from inferdiff.models.quantized.methods import reader_of
from inferdiff.models.quantized.reader import Reader, Unquantized
from inferdiff.models.safetensor_files import require_shards
from inferdiff.models.weight_source import ALL_ROWS, WeightSource, rows_of


def checkpoint_source(folder: Path) -> WeightSource:
    """The tensors that ``from_pretrained`` would load from this folder, dequantized."""
    if quantization_of(folder) is not None:
        return CheckpointSource(reader_of(str(folder), folder))
    if any(folder.glob("pytorch_model*.bin")) and not any(folder.glob("model*.safetensors")):
        return _Pickled(folder)
    return CheckpointSource(Unquantized(str(folder), folder, {}))


def _model_of(folder: Path) -> Any:
    model = weights.skeleton(folder)
    model.generation_config = generation.config_in(folder)
    return model


class CheckpointSource(WeightSource):
    """A checkpoint in safetensors."""

    def __init__(self, reader: Reader, original: Path | None = None) -> None:
        """With an ``original``, the model is the one that its config describes."""
        self._reader = reader
        self._computed: dict[str, torch.Tensor] = {}
        self._sizes: dict[str, int] = {}
        self._described_in = original or reader.folder
        self.folder = self._described_in if quantization_of(self._described_in) is None else None

    @cached_property
    def model(self) -> Any:
        return _model_of(self._described_in)

    @cached_property
    def parameters(self) -> Parameters:
        """Where each tensor is stored."""
        require_shards(self._reader.folder)
        parameters = Parameters(self.model, self._reader)
        parameters.require_whole()
        return parameters

    def check(self) -> None:
        self.parameters  # noqa: B018 (refuses a checkpoint that is not whole)

    @cached_property
    def names(self) -> Collection[str]:
        of_parameters = (name for name, _ in self.model.named_parameters(remove_duplicate=False))
        return dict.fromkeys([*of_parameters, *self.parameters.sources]).keys()

    @property
    def changed(self) -> Collection[str]:
        """All of a quantized checkpoint's tensors, since AWQ and SmoothQuant also change the norms."""
        return self.names if self._reader.is_quantized else ()

    def read(self, name: str, rows: slice = ALL_ROWS, device: str = "cpu") -> torch.Tensor:
        if name not in self.parameters.sources:
            if name not in self._computed:
                self._computed[name] = self._initial(name)
            return rows_of(self._computed[name], rows).to(device, copy=True)
        return self.parameters.read(name, rows, device)

    def stored_bytes(self, name: str) -> int:
        if name not in self._sizes:
            self._sizes[name] = sum(part.size for part in self._ranges(name, ALL_ROWS))
        return self._sizes[name]

    def read_ahead(self, name: str, rows: slice = ALL_ROWS) -> None:
        for part in self._ranges(name, rows):
            part.read_ahead()

    def _ranges(self, name: str, rows: slice) -> list[FileRange]:
        pieces = self.parameters.plan(name, rows).pieces if name in self.parameters.sources else []
        return [part for key, its_rows in pieces for part in self._reader.ranges(key, its_rows)]

    def _initial(self, name: str) -> torch.Tensor:
        """A parameter that the model computes where it is not stored, such as Marian's table of positions."""
        owner, _, attribute = name.rpartition(".")
        module = copy.deepcopy(self.model.get_submodule(owner)).to_empty(device="cpu", recurse=False)
        with torch.no_grad():
            self.model._init_weights(module)
        values: torch.Tensor = module.get_parameter(attribute).data
        return values


class _Pickled(WeightSource):
    """A checkpoint in torch's own format, which has no header to find a tensor by. It is loaded whole."""

    folder: Path

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def model(self) -> Any:
        return _model_of(self.folder)

    @cached_property
    def _tensors(self) -> dict[str, torch.Tensor]:
        return dict(weights.load_whole(self.folder).state_dict())

    def check(self) -> None:
        self._tensors  # noqa: B018 (refuses a checkpoint that is not whole)

    @property
    def names(self) -> Collection[str]:
        return self._tensors.keys()

    def read(self, name: str, rows: slice = ALL_ROWS, device: str = "cpu") -> torch.Tensor:
        return rows_of(self._tensors[name], rows).to(device, copy=True).contiguous()

    def stored_bytes(self, name: str) -> int:
        return self._tensors[name].nbytes

    def read_ahead(self, name: str, rows: slice = ALL_ROWS) -> None:
        """There is nothing left to fetch."""
