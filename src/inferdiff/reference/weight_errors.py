"""How far each stored tensor is from the original's, as a multiple of what rounding to nearest would cost.

Each matrix is judged by the error of its output, on the inputs that it gets in the original. One pass is enough for
that, so the original is streamed whatever its size.
"""

from __future__ import annotations

import contextlib
import functools
import math
import re
import statistics
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from inferdiff.core.failures import within_memory
from inferdiff.engines.transformers.loading import isolated
from inferdiff.judge.calibration import LAYER_LOSS
from inferdiff.models.stored_weights import StoredWeights
from inferdiff.models.weight_source import ALL_ROWS, WeightSource, pieces_of
from inferdiff.reference import bodies, streaming
from inferdiff.reference.layer_errors import layer_multiples
from inferdiff.reference.matrix_errors import MatrixErrors, matrix_errors
from inferdiff.reference.precise import without_optional_kernels


class WeightErrors(NamedTuple):
    stored: StoredWeights
    multiples: dict[str, float]
    """The error of each tensor or layer, as a multiple of what rounding to nearest costs."""
    layers: list[str]
    """The layers that are judged as a whole, because the quantizer has moved scales between their tensors."""


@within_memory("the original")
def measure_weights(
    original: WeightSource, stored: StoredWeights, device: str, cap: int, tokens: list[int]
) -> WeightErrors:
    """Measure the stored weights in a pass of the original over ``tokens``, in float32 and within ``cap`` bytes."""
    model = streaming.streamed(original, device, "float32", cap)
    layout = streaming.store_of(model).layout
    bodies.split(model, layout.layers)
    run = functools.partial(_run, model, tokens)
    with without_optional_kernels(model):
        multiples = _Tensors(model, stored).multiples(run)
        wrong_vectors = [name for name in multiples if multiples[name] > LAYER_LOSS and layout.shapes[name].ndim == 1]
        rescaled = [layer for layer in layout.layers if any(_is_within(name, [layer]) for name in wrong_vectors)]
        if not stored.may_move_scales or not rescaled:
            return WeightErrors(stored, multiples, [])
        of_layers = layer_multiples(model, stored, rescaled, run)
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
    """The parameters of the streamed original, each beside the values that the candidate stores for it."""

    def __init__(self, model: Any, stored: StoredWeights) -> None:
        self._model = model
        self._stored = stored
        self._store = streaming.store_of(model)
        self._shapes = {name: like.shape for name, like in self._store.layout.shapes.items()}
        self._judged_as = _first_names(self._store.source)
        self._errors: dict[tuple[str, int | None], MatrixErrors] = {}
        """By the parameter and its expert, if it has those: the errors of what the pass has multiplied by."""

    def multiples(self, run: Callable[[], None]) -> dict[str, float]:
        self._watch(run)
        names = dict.fromkeys(self._judged_as.values())
        return {name: self._multiple(name) for name in names if name not in self._stored.left_out}

    def _multiple(self, name: str) -> float:
        shape = self._shapes[name]
        if self._holds_experts(name):
            return _worst_expert([self._errors_of(name, expert) for expert in range(shape[0])])
        errors = self._errors_of(name, None)
        error = errors.of_outputs or errors.of_weights
        multiple = math.sqrt(error.actual / error.expected)
        is_in_a_layer = re.search(r"\.\d+\.", name)
        if shape == self._model.get_input_embeddings().weight.shape and not is_in_a_layer:  # or the output layer
            return max(multiple, errors.worst_row / 2)  # a row gets twice the limit, as an expert's weights do
        return multiple

    def _holds_experts(self, name: str) -> bool:
        """Whether the parameter is a stack of quantized matrices, one for each expert."""
        return len(self._shapes[name]) == 3 and bool(self._stored.grid(name))

    def _watch(self, run: Callable[[], None]) -> None:
        """Measure each quantized matrix while the pass has it loaded. The output layer is never loaded whole."""
        head = self._model.get_output_embeddings()
        inputs_of_head: list[torch.Tensor] = []
        with contextlib.ExitStack() as stack:
            if isinstance(head, torch.nn.Linear):
                keep = head.register_forward_pre_hook(lambda _, args: inputs_of_head.append(args[0]), prepend=True)
                stack.enter_context(keep)
            with _Products(self._see):
                run()
        self._store.drop()
        for inputs in inputs_of_head:
            owner = next(name for name, module in self._model.named_modules() if module is head)
            name = self._judged_as[f"{owner}.weight"]
            if name not in self._stored.left_out:
                self._errors[name, None] = self._errors_from_files(name, inputs.flatten(0, -2))

    def _see(self, inputs: torch.Tensor, matrix: torch.Tensor, transposed: bool) -> None:
        place = self._store.place_of(matrix) or self._among_resident(matrix)
        if place is None:
            return
        name = self._judged_as[place[0]]
        if name in self._stored.left_out or not self._stored.grid(name) or matrix.shape != self._shapes[name][-2:]:
            return
        expert = place[1] if self._holds_experts(name) else None
        self._errors[name, expert] = self._errors_of_loaded(name, expert, matrix, inputs.flatten(0, -2), transposed)

    def _among_resident(self, matrix: torch.Tensor) -> tuple[str, int] | None:
        resident = self._store.layout.resident
        return next(((name, 0) for name in resident if self._model.get_parameter(name) is matrix), None)

    def _errors_of(self, name: str, expert: int | None) -> MatrixErrors:
        if (name, expert) in self._errors:
            return self._errors[name, expert]
        if expert is None:
            return self._errors_from_files(name, None)
        return self._errors_of_loaded(name, expert, self._original(name, slice(expert, expert + 1))[0], None, False)

    def _errors_of_loaded(
        self, name: str, expert: int | None, true: torch.Tensor, inputs: torch.Tensor | None, transposed: bool
    ) -> MatrixErrors:
        if expert is None:
            held = self._stored.values(name, ALL_ROWS)
        else:
            [held] = self._stored.values(name, slice(expert, expert + 1))
        if transposed:
            true = true.T
            held = held.T
        return matrix_errors(true.__getitem__, held.__getitem__, true.shape, self._stored.grid(name), inputs)

    def _errors_from_files(self, name: str, inputs: torch.Tensor | None) -> MatrixErrors:
        original, held = (functools.partial(read, name) for read in (self._original, self._stored.values))
        return matrix_errors(original, held, self._shapes[name], self._stored.grid(name), inputs)

    def _original(self, name: str, rows: slice) -> torch.Tensor:
        return self._store.source.read(name, rows, self._store.device).float()


def _first_names(source: WeightSource) -> dict[str, str]:
    """For each parameter, the first of the names that it is tied under. Loading unties two whose values differ."""
    first_of: dict[int, str] = {}
    names = {}
    for name, like in source.model.named_parameters(remove_duplicate=False):
        first = first_of.setdefault(id(like), name)
        pieces = () if first == name else pieces_of(like.shape)
        is_the_same = all(source.read(name, rows).equal(source.read(first, rows)) for rows in pieces)
        names[name] = first if is_the_same else name
    return names


def _worst_expert(experts: list[MatrixErrors]) -> float:
    """The multiple of the worst expert.

    An expert gets few tokens or none, and chance on those would make the worst of thousands look wrong.
    So each is counted together with an average honest expert. Its weights alone must also be within twice the limit,
    which leaves room for GPTQ: that moves weights further than rounding does, to spare their outputs.
    """
    on_inputs = [expert.of_outputs for expert in experts if expert.of_outputs]
    usual = statistics.fmean(error.expected for error in on_inputs) if on_inputs else 0.0
    squares = [(error.actual + usual) / (error.expected + usual) for error in on_inputs]
    squares += [expert.of_weights.actual / expert.of_weights.expected / 4 for expert in experts]
    return math.sqrt(max(squares))


def _run(model: Any, tokens: list[int]) -> None:
    """One pass, up to the output layer."""
    ids = torch.tensor([tokens], device=streaming.store_of(model).device)
    for_the_decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with isolated(model), bodies.first_half():
        model(ids, use_cache=False, **for_the_decoder)


def _is_within(name: str, modules: Iterable[str]) -> bool:
    return any(name.startswith(f"{module}.") for module in modules)
