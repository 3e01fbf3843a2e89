"""What is asked of a quantized checkpoint's tensors. Each method of quantizing has a subclass."""

from __future__ import annotations

import importlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from inferdiff.core.errors import UsageError, first_line
from inferdiff.models.artifact import Grid, StoredWeights
from inferdiff.models.safetensor_files import TensorFiles


class Reader(TensorFiles):
    """Reads one method's tensors. A ``key`` is a stored tensor's, a ``name`` what it would be called unquantized."""

    activations: str | None = None
    """What its runtimes round the inputs of the quantized matrices to."""
    cache: str | None = None
    may_move_scales = False
    """Whether its makers move scales between the tensors of a layer, as AWQ and SmoothQuant do."""
    only_for_servers = False
    """Whether transformers has no quantizer for it. It would load the weights without their scales."""
    library = ""
    """The module that reading it needs."""

    def __init__(self, name: str, folder: Path, settings: dict[str, Any]) -> None:
        """``settings`` are the checkpoint's ``quantization_config``."""
        super().__init__(folder)
        self.name = name
        self.settings = settings
        try:
            if self.library:
                importlib.import_module(self.library)
        except ImportError as error:
            package = self.library.replace("_", "-")
            raise UsageError(f"{name} needs {package} ({first_line(error)}): pip install {package}") from error

    def name_of(self, key: str) -> str | None:
        """The name of the tensor that a stored one stands for. A scale or a zero point has none."""
        raise NotImplementedError

    def grid(self, name: str) -> Grid | None:
        """The levels that a tensor's weights lie on. ``None`` if it is not quantized."""
        raise NotImplementedError

    def dequantize(self, name: str) -> torch.Tensor:
        raise NotImplementedError

    def input_limit(self, name: str) -> float:
        """Where a stored scale makes a matrix clip its inputs."""
        return torch.inf

    def as_compared(self, model: Any, stored: StoredWeights) -> StoredWeights:
        """Its weights as they are compared with those of the original ``model``."""
        return replace(stored, may_move_scales=self.may_move_scales)

    def names(self) -> list[str]:
        return sorted(set(filter(None, map(self.name_of, self.files))))

    def values(self, name: str) -> torch.Tensor:
        try:
            values: torch.Tensor = self.dequantize(name) if self.grid(name) else self.tensor(name)
        except (KeyError, ValueError, IndexError, RuntimeError, AssertionError) as error:
            raise UsageError(
                f"The quantized tensors of {name} in {self.folder} do not fit together ({first_line(error)})."
            ) from error
        return values.float() if values.is_floating_point() else values
