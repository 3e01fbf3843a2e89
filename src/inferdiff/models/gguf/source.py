"""A GGUF file as the weights of a model in transformers."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from inferdiff.core.errors import NotRun
from inferdiff.models.gguf.file import GgufFile
from inferdiff.models.gguf.layouts import LAYOUTS
from inferdiff.models.gguf.mapping import FileMapping
from inferdiff.models.gguf.matching import matched_places
from inferdiff.models.gguf.place import Place
from inferdiff.models.weight_source import ALL_ROWS, WeightSource, span_of


class GgufWeights(WeightSource):
    """Raises ``NotRun`` unless the place of each parameter is proven.

    Rows of the vocabulary that the converter has trimmed are zero, and so are the parts for images and sound.
    """

    def __init__(self, file: GgufFile, model: Any, original: WeightSource | None = None) -> None:
        """The ``original`` shows the layout unless that ``is_known``, and gives trimmed rows in place of zeros."""
        self.model = model
        self.mapping = FileMapping(file, model)
        self.places = _proven_places(file, self.mapping, original)
        self._original = original
        self._shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}

    def check(self) -> None:
        """Its headers were read when the file was opened."""

    @property
    def names(self) -> Collection[str]:
        return self._shapes.keys()

    def read(self, name: str, rows: slice = ALL_ROWS, device: str = "cpu") -> torch.Tensor:
        if self._original and name in self.mapping.parameters and name not in self.places:
            return self._original.read(name, rows, device)
        shape = self._shapes[name]
        if not shape:
            return self.places[name].read(ALL_ROWS, device) if name in self.places else torch.zeros((), device=device)
        span = span_of(rows, shape[0])
        count = span.stop - span.start
        if name not in self.places:
            return torch.zeros((count, *shape[1:]), device=device)
        place = self.places[name]
        values = place.read(span if place.keeps_rows else rows, device)
        if len(values) == count:
            return values
        if self._original:
            trimmed = self._original.read(name, slice(span.start + len(values), span.stop), device).to(values)
        else:
            trimmed = values.new_zeros((count - len(values), *shape[1:]))
        return torch.cat([values, trimmed])

    def stored_bytes(self, name: str) -> int:
        return sum(tensor.n_bytes for tensor in self.places[name].tensors) if name in self.places else 0

    def read_ahead(self, name: str, rows: slice = ALL_ROWS) -> None:
        if name in self.places:
            self.places[name].read_ahead(rows)


def is_known(file: GgufFile, config: Any) -> bool:
    """Whether the file can be read as a model of this config without the original's weights."""
    layout = LAYOUTS.get(config.get_text_config(decoder=True).model_type)
    return layout is not None and file.architecture in layout.architectures.split()


def _proven_places(file: GgufFile, mapping: FileMapping, original: WeightSource | None) -> dict[str, Place]:
    name = file.path.name
    model_type = mapping.config.model_type
    if any(key.startswith("prism.hadamard.") for key in file.metadata):
        raise NotRun(f"the matrices of {name} are rotated by a Hadamard transform, which inferdiff does not undo")
    if is_known(file, mapping.config):
        places = mapping.places(LAYOUTS[model_type].rearrangements)
        if misfit := mapping.misfit(places):
            raise NotRun(f"{name} cannot be read as the {model_type} model of this config: {misfit}")
        return places
    if original:
        return matched_places(mapping, original, name)
    if model_type in LAYOUTS:
        expected = " or ".join(LAYOUTS[model_type].architectures.split())
        raise NotRun(
            f"the config is of a {model_type} model, whose GGUF architecture is {expected}, but that of {name} is "
            f"{file.architecture}. Name the file's own config, or an original with its weights"
        )
    raise NotRun(f"inferdiff can only find how a GGUF file of {model_type} is arranged from the original's weights")
