"""How far each stored tensor is from the original's, as a multiple of what rounding to nearest would cost.

Each matrix is judged by the error of its output, on the inputs that it gets in the original.
"""

from __future__ import annotations

import contextlib
import functools
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from inferdiff.core.failures import within_memory
from inferdiff.core.trace import FLOAT_RANGES
from inferdiff.engines.transformers.loading import isolated, load
from inferdiff.judge.calibration import FLOAT_TENSOR_ERROR, LAYER_LOSS
from inferdiff.models.artifact import Artifact
from inferdiff.models.stored_weights import Grid, StoredWeights
from inferdiff.reference.precise import without_optional_kernels

_MEAN_STEP = 0.74
"""Between two powers of two, a float's step is this share of its value over two to the bits of its mantissa."""
_CLEARLY_LESS = 0.9
_BY_TWOS = 1.5
"""How much coarser the levels are, on average, under a scale that must be a power of two."""
_TINY = 1e-24
"""Keeps an expected error from being zero."""


class WeightErrors(NamedTuple):
    stored: StoredWeights
    multiples: dict[str, float]
    """The error of each tensor or layer, as a multiple of what rounding to nearest costs."""
    layers: list[str]
    """The layers that are judged as a whole, because the quantizer has moved scales between their tensors."""


class _SquaredError(NamedTuple):
    actual: float
    expected: float
    """What rounding to nearest would make it."""


@within_memory("the original")
def measure_weights(original: Path, candidate: Artifact, device: str, tokens: list[int]) -> WeightErrors:
    """Load the checkpoint ``original`` in float32, and measure the candidate's weights in a pass over ``tokens``."""
    model = load(original, device, "float32", experts_implementation="eager")
    stored = candidate.stored_weights(model)
    with without_optional_kernels(model):
        tensors = _Tensors(model, stored)
        multiples = tensors.multiples(tokens)
        wrong_vectors = [name for name in multiples if multiples[name] > LAYER_LOSS and tensors.is_a_vector(name)]
        rescaled = [layer for layer in _layers(model) if any(_is_within(name, [layer]) for name in wrong_vectors)]
        if not stored.may_move_scales or not rescaled:
            return WeightErrors(stored, multiples, [])
        of_layers = _layer_multiples(model, stored, tokens, rescaled)
    layers = list(of_layers)
    of_other_tensors = {name: multiple for name, multiple in multiples.items() if not _is_within(name, layers)}
    return WeightErrors(stored, of_other_tensors | of_layers, layers)


class _Products(TorchFunctionMode):
    """Shows each product with a matrix to a function. Experts are no modules, so a hook would not see theirs."""

    def __init__(self, see: Callable[[torch.Tensor, torch.Tensor, bool], None]) -> None:
        """``see`` takes the inputs, the matrix, and whether the matrix is stored transposed."""
        super().__init__()
        self._see = see

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.nn.functional.linear and len(args) > 1:
            self._see(args[0], args[1], False)
        elif func is torch.addmm:  # GPT-2's layers
            self._see(args[1], args[2], True)
        return func(*args, **(kwargs or {}))


class _Tensors:
    """The parameters of the original, each beside the values that the candidate stores for it."""

    def __init__(self, model: Any, stored: StoredWeights) -> None:
        self._model = model
        self._stored = stored
        self._stored_values = functools.lru_cache(maxsize=2)(stored.values)
        self._originals: dict[str, torch.Tensor] = {
            name: parameter.data for name, parameter in model.named_parameters() if name not in stored.left_out
        }

    def is_a_vector(self, name: str) -> bool:
        return self._originals[name].ndim == 1

    def multiples(self, tokens: list[int]) -> dict[str, float]:
        on_inputs = self._errors_on_inputs(tokens)
        embedding = self._model.get_input_embeddings().weight
        multiples = {}
        for name, original in self._originals.items():
            if self._holds_experts(name):
                of_weights = [self._error(name, expert) for expert in range(len(original))]
                multiples[name] = _worst_expert(of_weights, list(on_inputs[name].values()))
            else:
                error = on_inputs[name].get(0) or self._error(name, 0)
                multiples[name] = math.sqrt(error.actual / error.expected)
            is_in_a_layer = re.search(r"\.\d+\.", name)
            if original.shape == embedding.shape and not is_in_a_layer:  # the embedding, or the output layer
                held = self._stored_values(name).to(original)
                multiples[name] = max(multiples[name], _worst_row(original, held, self._stored.grid(name)))
        return multiples

    def _holds_experts(self, name: str) -> bool:
        """Whether the parameter is a stack of quantized matrices, one for each expert."""
        return self._originals[name].ndim == 3 and bool(self._stored.grid(name))

    def _errors_on_inputs(self, tokens: list[int]) -> dict[str, dict[int, _SquaredError]]:
        """The error of each matrix that a pass multiplies by: by its parameter, and then by its expert or 0."""
        matrix_at = {}
        for name, original in self._originals.items():
            for expert, matrix in enumerate(original if self._holds_experts(name) else [original]):
                matrix_at[matrix.data_ptr()] = name, expert
        errors: dict[str, dict[int, _SquaredError]] = defaultdict(dict)

        def see(inputs: torch.Tensor, matrix: torch.Tensor, transposed: bool) -> None:
            if matrix.data_ptr() not in matrix_at:
                return
            name, expert = matrix_at[matrix.data_ptr()]
            if matrix.shape == self._originals[name].shape[-2:]:
                errors[name][expert] = self._error(name, expert, inputs.reshape(-1, inputs.shape[-1]), transposed)

        with _Products(see):
            _run(self._model, tokens)
        return errors

    def _error(
        self, name: str, expert: int, inputs: torch.Tensor | None = None, transposed: bool = False
    ) -> _SquaredError:
        """The error of a matrix's output for these inputs. Without inputs, it is that of the weights themselves."""
        original = self._originals[name]
        held = self._stored_values(name).to(original)
        if self._holds_experts(name):
            original = original[expert]
            held = held[expert]
        error = held - original
        grid = self._stored.grid(name)
        if grid is None:
            expected = (FLOAT_TENSOR_ERROR * original.norm() + 1e-6).square()
        else:
            if transposed:
                original = original.T
                error = error.T
            power = torch.ones_like(original[0]) if inputs is None else inputs.square().sum(0)
            expected = (_steps(original, grid).square().sum(0) / 12 * power).sum()
            if inputs is not None:
                error = inputs @ error.T
        return _SquaredError(float(error.square().sum().nan_to_num(torch.inf)), float(expected) + _TINY)


def _worst_row(original: torch.Tensor, held: torch.Tensor, grid: Grid | None) -> float:
    """The multiple of the worst token's row, which is lost in the error of a whole vocabulary.

    It is halved, so that a row gets twice the limit, as an expert's weights do.
    """
    if grid:
        expected = _steps(original, grid).square().sum(1) / 12
    else:
        expected = (FLOAT_TENSOR_ERROR * original.norm(dim=1) + 1e-6).square()
    errors = (held - original).square().sum(1).nan_to_num(torch.inf)
    return math.sqrt(float((errors / (expected.clamp(min=expected.mean()) + _TINY)).max())) / 2


def _worst_expert(of_weights: list[_SquaredError], on_inputs: list[_SquaredError]) -> float:
    """The multiple of the worst expert.

    An expert gets few tokens or none, and chance on those would make the worst of thousands look wrong.
    So each is counted together with an average honest expert. Its weights alone must also be within twice the limit,
    which leaves room for GPTQ: that moves weights further than rounding does, to spare their outputs.
    """
    usual = statistics.fmean(error.expected for error in on_inputs) if on_inputs else 0.0
    squares = [(error.actual + usual) / (error.expected + usual) for error in on_inputs]
    squares += [error.actual / error.expected / 4 for error in of_weights]
    return math.sqrt(max(squares))


def _run(model: Any, tokens: list[int]) -> None:
    ids = torch.tensor([tokens], device=model.device)
    for_the_decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with isolated(model):
        model(ids, use_cache=False, **for_the_decoder)


def _layers(model: Any) -> list[str]:
    """The names of the model's layers, which are the members of its outermost lists of modules."""
    lists = [name for name, module in model.named_modules() if isinstance(module, torch.nn.ModuleList)]
    outermost = [name for name in lists if not _is_within(name, lists)]
    return [f"{name}.{index}" for name in outermost for index in range(len(model.get_submodule(name)))]


def _is_within(name: str, modules: list[str]) -> bool:
    return any(name.startswith(f"{module}.") for module in modules)


def _layer_multiples(model: Any, stored: StoredWeights, tokens: list[int], layers: list[str]) -> dict[str, float]:
    """The multiple of each of these layers as a whole.

    Each runs on its own input again: with the stored weights, and with noise of the size of rounding. The median token
    decides, since either may tip a router for a few. A layer that does better with the original's vectors had no
    scales moved into its matrices, so it is left out.
    """
    multiples: dict[str, float] = {}
    visited: set[str] = set()
    chance = torch.Generator().manual_seed(0)

    def as_stored(name: str, original: torch.Tensor) -> torch.Tensor:
        weight: torch.Tensor = stored.values(name).to(original)
        return weight

    def with_original_vectors(name: str, original: torch.Tensor) -> torch.Tensor:
        return original if original.ndim == 1 else as_stored(name, original)

    def noisy(name: str, original: torch.Tensor) -> torch.Tensor:
        grid = stored.grid(name)
        steps = _steps(original.flatten(0, -2), grid).view_as(original) if grid else 4 * FLOAT_TENSOR_ERROR * original
        return original + steps * (torch.rand(original.shape, generator=chance).to(original) - 0.5)

    def measure(layer_name: str, layer: Any, args: Any, kwargs: Any, output: Any) -> None:
        if layer_name in visited:  # its own further runs come here too
            return
        visited.add(layer_name)

        def error_with(change: Callable[[str, torch.Tensor], torch.Tensor]) -> torch.Tensor:
            weights = {name: change(f"{layer_name}.{name}", weight.data) for name, weight in layer.named_parameters()}
            changed_output = torch.func.functional_call(layer, weights, args, kwargs)
            error: torch.Tensor = (_hidden(changed_output) - _hidden(output)).norm(dim=-1).median()
            return error

        actual = error_with(as_stored)
        expected = error_with(noisy)
        is_better_unscaled = error_with(with_original_vectors) < _CLEARLY_LESS * actual
        if not is_better_unscaled:
            multiples[layer_name] = float((actual / (expected + 1e-12)).nan_to_num(torch.inf))

    with contextlib.ExitStack() as hooks:
        for layer_name in layers:
            hook = functools.partial(measure, layer_name)
            hooks.enter_context(model.get_submodule(layer_name).register_forward_hook(hook, with_kwargs=True))
        _run(model, tokens)
    return multiples


def _hidden(output: Any) -> torch.Tensor:
    hidden: torch.Tensor = output[0] if isinstance(output, tuple) else output
    return hidden


def _steps(weight: torch.Tensor, grid: Grid) -> torch.Tensor:
    """The distance between two levels of the grid, for each weight."""
    rows = weight.reshape(1, -1) if grid.group == 0 else weight
    size = grid.group if grid.group > 0 else rows.shape[1]
    groups = torch.nn.functional.pad(rows, (0, -rows.shape[1] % size)).unflatten(1, (-1, size))
    span = 2 * groups.abs().amax(-1) if grid.symmetric else groups.amax(-1).clamp(min=0) - groups.amin(-1).clamp(max=0)
    spans: torch.Tensor = span.repeat_interleave(size, dim=1)[:, : rows.shape[1]].reshape(weight.shape)
    if not grid.mantissa:
        return spans / ((1 << grid.bits) - 1)
    least, most = FLOAT_RANGES[grid.mantissa]
    smallest = spans / 2 / most * least * (_BY_TWOS if grid.scales_by_twos else 1)
    return torch.maximum(_MEAN_STEP * weight.abs(), smallest) / (1 << grid.mantissa)
