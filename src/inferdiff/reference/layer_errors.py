"""The error of a layer as a whole, where a quantizer has moved scales between its tensors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from inferdiff.judge.calibration import FLOAT_TENSOR_ERROR
from inferdiff.models.overlay import Overlay
from inferdiff.models.stored_weights import StoredWeights
from inferdiff.models.weight_source import ALL_ROWS, WeightSource, rows_of
from inferdiff.reference import streaming
from inferdiff.reference.matrix_errors import steps

_CLEARLY_LESS = 0.9

Change = Callable[[str, slice], torch.Tensor]
"""Gives other values for some rows of a parameter."""


def layer_multiples(
    model: Any, stored: StoredWeights, layers: Sequence[str], run: Callable[[], None]
) -> dict[str, float]:
    """The multiple of each of these layers of the streamed original. ``run`` takes one pass through it.

    Each runs on its own input again: with the stored weights, and with noise of the size of rounding. The median token
    decides, since either may tip a router for a few. A layer that does better with the original's vectors had no
    scales moved into its matrices, so it is left out.
    """
    store = streaming.store_of(model)
    original = store.source
    shapes = store.layout.shapes
    names = [name for name in shapes if name.startswith(tuple(f"{layer}." for layer in layers))]

    def with_original_vectors(name: str, rows: slice) -> torch.Tensor:
        return original.read(name, rows) if shapes[name].ndim == 1 else stored.values(name, rows)

    def streamed_with(change: Change) -> Any:
        return streaming.streamed(_Changed(original, names, change), store.device, "float32", store.room.cap)

    noisy = _with_noise(original, stored, {name: shapes[name].shape for name in names})
    others = [streamed_with(change) for change in (stored.values, noisy, with_original_vectors)]
    multiples: dict[str, float] = {}

    def measure(layer: str, _: Any, args: Any, kwargs: Any, output: Any) -> None:
        def error_in(other: Any) -> torch.Tensor:
            changed_output = other.get_submodule(layer)(*args, **kwargs)
            streaming.store_of(other).drop()
            error: torch.Tensor = (_hidden(changed_output) - _hidden(output)).norm(dim=-1).median()
            return error

        store.drop()  # so that one copy of the layer is loaded at a time
        actual, expected, unscaled = map(error_in, others)
        if not unscaled < _CLEARLY_LESS * actual:
            multiples.setdefault(layer, float((actual / (expected + 1e-12)).nan_to_num(torch.inf)))

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hook = functools.partial(measure, layer)
            hooks.enter_context(model.get_submodule(layer).register_forward_hook(hook, with_kwargs=True))
        run()
    return multiples


class _Changed(Overlay):
    def __init__(self, base: WeightSource, names: Collection[str], change: Change) -> None:
        super().__init__(base)
        self._names = set(names)
        self._change = change

    @property
    def own(self) -> Collection[str]:
        return self._names

    def read_own(self, name: str, rows: slice) -> torch.Tensor:
        return self._change(name, rows)


def _with_noise(original: WeightSource, stored: StoredWeights, shapes: dict[str, torch.Size]) -> Change:
    """Adds noise of the size of rounding. A weight gets the same, whichever experts are read and in whatever order."""
    chance = torch.Generator().manual_seed(0)
    states = {}
    for name, shape in shapes.items():
        for expert in range(shape[0] if len(shape) == 3 else 1):
            states[name, expert] = chance.get_state()
            torch.rand(shape[1:] if len(shape) == 3 else shape, generator=chance)

    def noisy(name: str, rows: slice) -> torch.Tensor:
        by_expert = len(shapes[name]) == 3
        true = original.read(name, rows if by_expert else ALL_ROWS).float()
        grid = stored.grid(name)
        sizes = steps(true.flatten(0, -2), grid).view_as(true) if grid else 4 * FLOAT_TENSOR_ERROR * true
        chance.set_state(states[name, (rows.start or 0) if by_expert else 0])
        values = true + sizes * (torch.rand(true.shape, generator=chance) - 0.5)
        return values if by_expert else rows_of(values, rows)

    return noisy


def _hidden(output: Any) -> torch.Tensor:
    hidden: torch.Tensor = output[0] if isinstance(output, tuple) else output
    return hidden
