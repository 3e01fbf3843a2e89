"""Find how the builder has arranged each of a model's matrices in a graph, from their values.

It transposes matrices, splits or joins them, and reorders their rows. The rows of the graph are matched with the
original's, in a few layers at once, and that arrangement must then hold in every layer. An arrangement that the engine
does not expect still shows, in the engine's output.
"""

from __future__ import annotations

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from inferdiff.core.errors import NotRun
from inferdiff.core.trace import Floats, Ints
from inferdiff.core.words import some
from inferdiff.models.artifact import same_values
from inferdiff.models.weight_source import WeightSource

Shapes = Mapping[str, tuple[int, ...]]
Read = Callable[[str], Floats]
_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")
_LAYERS = 4
"""How many layers the matching looks at."""
_COLUMNS = 512
"""How many columns of each matrix it looks at."""
_ALIKE = 0.6
"""The least cosine between a row and its quantized self. One bit a weight keeps about 0.8."""
_FORMS: tuple[Callable[[Floats], Floats], ...] = (lambda x: x, lambda x: x - 1, lambda x: np.log(-x))
"""They undo what the builder does to unquantized tensors: it adds one to some norms, and stores -exp(A_log)."""


class Place(Protocol):
    """Where one of the original's parameters is in a converted file, and how to read it in the original's shape."""

    @property
    def name(self) -> str: ...
    def read(self, read: Read, original: WeightSource, parameter: str) -> Floats: ...


@dataclass(frozen=True)
class _Unquantized:
    name: str
    form: Callable[[Floats], Floats]

    def read(self, read: Read, original: WeightSource, parameter: str) -> Floats:
        with np.errstate(invalid="ignore", divide="ignore"):
            return self.form(read(self.name)).reshape(original.model.get_parameter(parameter).shape)


@dataclass(frozen=True, eq=False)
class Arrangement:
    """The place of a matrix: which rows of which of the file's tensors it is made of."""

    pieces: tuple[tuple[str, bool], ...]
    """The file's tensors whose rows are put one below the other, each with whether it is transposed first."""
    rows: Ints
    """Which of those rows the matrix has. They are fewer than its own if the converter has trimmed it."""
    transposed: bool

    @property
    def name(self) -> str:
        return self.pieces[0][0]

    def in_layer(self, layer: str | None) -> Arrangement:
        pieces = tuple((_in_layer(name, layer), turned) for name, turned in self.pieces)
        return Arrangement(pieces, self.rows, self.transposed)

    def read(self, read: Read, original: WeightSource, parameter: str) -> Floats:
        """The matrix in the original's shape. Rows that the converter has trimmed are taken from the ``original``."""
        like = original.model.get_parameter(parameter)
        stacked = _stacked([(read(name), turned) for name, turned in self.pieces], like.ndim)
        in_place = np.array_equal(self.rows, np.arange(stacked.shape[-2]))
        values = stacked if in_place else stacked[..., self.rows, :]
        values = np.ascontiguousarray(values.swapaxes(-1, -2) if self.transposed else values)
        if len(values) >= len(like):
            return values
        trimmed = original.read(parameter, slice(len(values), None)).float().numpy()
        return np.concatenate([values, trimmed])


def layer_of(name: str) -> str | None:
    match = _LAYER.search(name)
    return match[0] if match else None


def _role_of(name: str) -> str:
    """A tensor's name without its layer's number, which it shares with the same tensor of the other layers."""
    return _in_layer(name, "N")


def places(
    original: WeightSource, named: Mapping[str, str], shapes: Shapes, arranged: Set[str], read: Read, file: str
) -> dict[str, Place]:
    """Where each of the ``original``'s parameters is. One that is not quantized may have no known place.

    ``shapes`` are those of the file's tensors, of which each in ``arranged`` must be matched. ``named`` has the tensor
    that should hold a parameter, where its name tells.
    """
    parameters = dict(original.model.named_parameters(remove_duplicate=False))
    whole = {name: stored for name, stored in named.items() if stored not in arranged}
    arrangements = _match(
        original,
        {name: parameter for name, parameter in parameters.items() if name not in whole},
        {name: stored for name, stored in named.items() if name not in whole},
        {name: shapes[name] for name in arranged},
        functools.lru_cache(maxsize=2)(read),
    )
    used = {name for arrangement in arrangements.values() for name, _ in arrangement.pieces}
    without_a_place = named.keys() - whole.keys() - arrangements.keys()
    unmatched = {named[name] for name in without_a_place} | (arranged - used)
    if unmatched:
        raise NotRun(
            f"no arrangement of the original's weights gives {some(sorted(unmatched), 2)} in {file}. The file is "
            "damaged or made from other weights, or its converter changes these in a way that inferdiff does not know"
        )
    return {**arrangements, **_unquantized(original, whole, shapes, read)}


def _unquantized(original: WeightSource, named: Mapping[str, str], shapes: Shapes, read: Read) -> dict[str, Place]:
    """The places of the tensors that are stored whole. A form that is right in one layer must be right in all."""
    alike = defaultdict(list)
    for name, stored in named.items():
        if math.prod(shapes[stored]) == original.model.get_parameter(name).numel():
            alike[_role_of(name)].append(name)

    def is_right(name: str, form: Callable[[Floats], Floats]) -> bool:
        values = _Unquantized(named[name], form).read(read, original, name)
        return same_values(values, original.read(name).float().numpy(), "bfloat16", 1e-6)

    unquantized: dict[str, Place] = {}
    for names in alike.values():
        for form in _FORMS:
            if any(is_right(name, form) for name in names):
                unquantized |= {name: _Unquantized(named[name], form) for name in names}
                break
    return unquantized


def _match(
    original: WeightSource, parameters: Mapping[str, Any], named: Mapping[str, str], shapes: Shapes, read: Read
) -> dict[str, Arrangement]:
    """The arrangement of each matrix that has one. Its own tensor is tried first, then the layer's unnamed ones too."""
    alike = defaultdict(list)
    for name, parameter in parameters.items():
        if parameter.ndim in (2, 3):
            alike[_role_of(name), parameter.shape, _role_of(named.get(name, ""))].append(name)
    arrangements: dict[str, Arrangement] = {}
    for names in alike.values():
        first = names[0]
        layers = [layer_of(name) for name in names]
        own = [named[first]] if first in named else []
        unnamed = sorted(stored for stored in shapes.keys() - named.values() if layer_of(stored) == layer_of(first))
        pools = [own] if own else []
        if unnamed:
            pools.append(own + unnamed)
        stride = math.ceil(len(names) / _LAYERS)
        samples = {layer_of(name): original.read(name) for name in names[::stride]}
        for pool in pools:
            in_all_layers = [stored for stored in pool if _is_in_all(stored, layers, shapes)]
            if arrangement := _arrangement(samples, in_all_layers, shapes, read):
                arrangements |= {name: arrangement.in_layer(layer_of(name)) for name in names}
                break
    return arrangements


def _is_in_all(name: str, layers: Sequence[str | None], shapes: Shapes) -> bool:
    return all(shapes.get(_in_layer(name, layer)) == shapes[name] for layer in layers)


def _in_layer(name: str, layer: str | None) -> str:
    return _LAYER.sub(layer, name, count=1) if layer else name


def _stacked(pieces: Sequence[tuple[Floats, bool]], dimensions: int) -> Floats:
    turned = [values.swapaxes(-1, -2) if transposed else values for values, transposed in pieces]
    turned = [values.reshape(-1, values.shape[-1]) if dimensions == 2 else values for values in turned]
    return np.concatenate(turned, axis=-2) if len(turned) > 1 else turned[0]


def _arrangement(
    samples: Mapping[str | None, Any], pool: Collection[str], shapes: Shapes, read: Read
) -> Arrangement | None:
    """How one matrix is made of the tensors in ``pool``, if it is.

    ``samples`` has the original's matrix in a few layers. Of experts, the first one is looked at.
    """
    shape = tuple(next(iter(samples.values())).shape)

    def corner(values: Any) -> Any:
        return (values[0] if len(shape) == 3 else values)[:, :_COLUMNS]

    def stored_corner(name: str, turned: bool, layer: str | None) -> Any:
        return corner(_stacked([(read(_in_layer(name, layer)), turned)], len(shape))).copy()

    for transposed in (False, True):
        pieces = _pieces_that_fit(pool, shapes, shape, transposed)
        if not pieces:
            continue
        wanted = [corner(matrix.mT if transposed else matrix).float().cpu().numpy() for matrix in samples.values()]
        by_layer = [[stored_corner(name, turned, layer) for name, turned in pieces] for layer in samples]
        heights = [len(piece) for piece in by_layer[0]]
        is_outside_the_layers = None in samples
        stored = [np.concatenate(corners) for corners in by_layer]
        rows = _rows(wanted, stored, heights[0] if is_outside_the_layers else None)
        if rows is not None:
            piece_of_row = np.repeat(range(len(pieces)), heights)
            used = np.unique(piece_of_row[rows])
            renumbered = np.cumsum(np.isin(piece_of_row, used)) - 1
            return Arrangement(tuple(pieces[index] for index in used), renumbered[rows], transposed)
    return None


def _pieces_that_fit(
    pool: Collection[str], shapes: Shapes, shape: tuple[int, ...], transposed: bool
) -> list[tuple[str, bool]]:
    """The tensors whose rows are as long as those of a matrix of this shape, each with whether it is turned first."""
    width = shape[-2] if transposed else shape[-1]
    pieces = []
    for name in pool:
        for turned, axis in ((False, -1), (True, -2)):
            has_its_experts = len(shape) == 2 or shapes[name][:-2] == shape[:1]
            if shapes[name][axis] == width and has_its_experts:
                pieces.append((name, turned))
    return pieces


def _rows(wanted: Sequence[Floats], stored: Sequence[Floats], first: int | None) -> Ints | None:
    """For each wanted row, the stored one. A matrix outside the layers is the ``first`` rows, and may be trimmed."""
    in_place = np.arange(min(len(wanted[0]), first or len(wanted[0])))
    if len(in_place) <= len(stored[0]) and _fits(wanted, stored, in_place):
        return in_place
    if first or len(wanted[0]) > len(stored[0]):
        return None
    wanted_units = np.hstack([_unit(matrix) for matrix in wanted])
    stored_units = np.hstack([_unit(matrix) for matrix in stored])
    blocks = np.array_split(wanted_units, len(wanted_units) // 1024 + 1)
    nearest = np.concatenate([(block @ stored_units.T).argmax(-1) for block in blocks])
    is_zero = ~wanted_units.any(-1)
    of_nonzero_rows = nearest[~is_zero]
    nearest[is_zero] = np.abs(stored_units).sum(-1).argmin()
    is_one_to_one = len(np.unique(of_nonzero_rows)) == len(of_nonzero_rows)
    return nearest if is_one_to_one and _fits(wanted, stored, nearest) else None


def _fits(wanted: Sequence[Floats], stored: Sequence[Floats], rows: Ints) -> bool:
    """Whether these stored rows are the wanted ones in one layer at least. A fault may have spoiled the others."""
    layers = zip(wanted, stored, strict=True)
    return any(_are_alike(expected[: len(rows)], actual[rows]) for expected, actual in layers)


def _are_alike(expected: Floats, actual: Floats) -> bool:
    """Whether nearly all rows point the same way, and no scale has been folded in."""
    lengths = np.linalg.norm(expected, axis=-1)
    cosines = (_unit(expected) * _unit(actual)).sum(-1)[lengths > 0.1 * np.median(lengths)]
    if not len(cosines):
        return True
    shared = float(np.vdot(expected, actual))
    same_scale = all(shared < 1.05 * float(np.vdot(matrix, matrix)) for matrix in (expected, actual))
    return bool((cosines > _ALIKE).mean() > 0.98) and same_scale


def _unit(rows: Floats) -> Floats:
    unit: Floats = np.nan_to_num(rows / np.linalg.norm(rows, axis=-1, keepdims=True).clip(min=1e-30))
    return unit
