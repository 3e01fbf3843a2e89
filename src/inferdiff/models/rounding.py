"""A checkpoint's weights as a format holds them that only rounds. The reference takes these, so storing is no error."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cached_property
from pathlib import Path

import torch

from inferdiff.models.checkpoint_source import checkpoint_source
from inferdiff.models.overlay import Overlay
from inferdiff.models.weight_source import ALL_ROWS, pieces_of
from inferdiff.models.weights import stored_dtype


class Rounded(Overlay):
    """The parameters in another dtype."""

    def __init__(
        self, folder: Path, floats: str, is_rounded: Callable[[str, torch.Tensor], bool] = lambda name, like: True
    ) -> None:
        """``is_rounded`` picks parameters, by their name and by a tensor of their shape."""
        super().__init__(checkpoint_source(folder))
        self._checkpoint = folder
        self._floats = floats
        self._is_rounded = is_rounded

    @cached_property
    def own(self) -> Collection[str]:
        if self._changes_nothing():
            return ()
        parameters = self.model.named_parameters(remove_duplicate=False)
        floats = (name for name, like in parameters if like.is_floating_point() and self._is_rounded(name, like))
        return dict.fromkeys(floats).keys()

    def _changes_nothing(self) -> bool:
        return self._floats == "float32" or self._floats == stored_dtype(self._checkpoint)

    def read_own(self, name: str, rows: slice) -> torch.Tensor:
        rounded: torch.Tensor = self.base.read(name, rows).to(getattr(torch, self._floats))
        return rounded


class InIntegers(Rounded):
    """The parameters as CTranslate2 computes with them.

    Matrices may be ``stored`` as integers, and may be made into other integers to be ``computed`` with. All else is
    stored as ``floats``.
    """

    def __init__(self, folder: Path, floats: str, stored: str | None, computed: str | None) -> None:
        super().__init__(folder, floats)
        self._stored = stored
        self._kinds = list(dict.fromkeys(filter(None, (stored, computed))))
        self._largest: dict[str, torch.Tensor] = {}

    def _changes_nothing(self) -> bool:
        return not self._kinds and super()._changes_nothing()

    def read_own(self, name: str, rows: slice) -> torch.Tensor:
        module = self.model.get_submodule(name.rpartition(".")[0])
        shape = self.model.get_parameter(name).shape
        is_transposed = type(module).__name__ == "Conv1D"
        embeds = isinstance(module, torch.nn.Embedding) and shape == self.model.get_input_embeddings().weight.shape
        if len(shape) != 2 or not (is_transposed or embeds or isinstance(module, torch.nn.Linear)):
            return super().read_own(name, rows)
        read = self.base.read if self._stored else super().read_own
        if is_transposed:
            return self._as_integers(name, read(name, ALL_ROWS).T).T[rows]
        return self._as_integers(name, read(name, rows))

    def _as_integers(self, name: str, values: torch.Tensor) -> torch.Tensor:
        """Rows of a matrix, rounded to int8 with a scale for each row, or to int16 with one scale."""
        values = values.float()
        for kind in self._kinds:
            if kind == "int8":
                largest = values.abs().amax(dim=1, keepdim=True)
                steps = 127
            else:
                largest = torch.stack([self._largest_weight(member) for member in self._fused_with(name)]).amax()
                steps = 1024
            # A division of tensors: `127 / largest` would multiply by a reciprocal, and round some ties otherwise.
            scale = torch.full_like(largest, steps) / largest.where(largest > 0, 1)
            values = (values * scale).round() / scale
        return values

    def _fused_with(self, name: str) -> list[str]:
        """A matrix and those fused with it. CTranslate2 fuses the projections that read one input."""
        parent, _, module = name.rpartition(".")[0].rpartition(".")
        groups = [["q_proj", "k_proj", "v_proj"], ["q", "k", "v"]]
        if parent.endswith(("encoder_attn", "EncDecAttention")):  # the queries of cross-attention read another input
            groups = [group[1:] for group in groups]
        fused = [f"{parent}.{member}.weight" for group in groups if module in group for member in group]
        return [member for member in fused if member in self.names] or [name]

    def _largest_weight(self, name: str) -> torch.Tensor:
        if name not in self._largest:
            pieces = (self.base.read(name, rows) for rows in pieces_of(self.model.get_parameter(name).shape))
            self._largest[name] = torch.stack([piece.abs().amax().float() for piece in pieces]).amax()
        return self._largest[name]
