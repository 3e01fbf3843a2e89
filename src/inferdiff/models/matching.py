"""Find how a converter has arranged each of a model's matrices, from their values.

Converters transpose matrices, split or join them, and reorder their rows. No table says which here. The rows of the
file are matched with the original's, in a few layers at once, and that arrangement must then hold in every layer and
for every expert. An arrangement that the engine does not expect still shows, in the engine's output.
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

Shapes = Mapping[str, tuple[int, ...]]
Read = Callable[[str], Floats]
_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")
_LAYERS, _COLUMNS = 4, 512
"""How many of them the matching looks at."""
_ALIKE = 0.6
"""The least cosine between a row and its quantized self. One bit a weight keeps about 0.8."""
_FORMS: tuple[Callable[[Floats], Floats], ...] = (lambda x: x, lambda x: x - 1, lambda x: np.log(-x))
"""They undo what converters do to unquantized tensors: they add one to some norms, and store -exp(A_log)."""


class Place(Protocol):
    @property
    def name(self) -> str: ...
    def read(self, read: Read, original: Any) -> Floats: ...


@dataclass(frozen=True)
class _Unquantized:
    name: str
    form: Callable[[Floats], Floats]

    def read(self, read: Read, original: Any) -> Floats:
        with np.errstate(invalid="ignore", divide="ignore"):
            return self.form(read(self.name)).reshape(original.shape)


@dataclass(frozen=True, eq=False)
class Arrangement:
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

    def read(self, read: Read, original: Any) -> Floats:
        """Rows that were trimmed are the ``original``'s."""
        stacked = _stacked([(read(name), turned) for name, turned in self.pieces], original.ndim)
        in_place = np.array_equal(self.rows, np.arange(stacked.shape[-2]))
        values = stacked if in_place else stacked[..., self.rows, :]
        values = np.ascontiguousarray(values.swapaxes(-1, -2) if self.transposed else values)
        return (
            np.concatenate([values, original[len(values) :].float().cpu().numpy()])
            if len(values) < len(original)
            else values
        )


def layer_of(name: str) -> str | None:
    return found[0] if (found := _LAYER.search(name)) else None


def _role_of(name: str) -> str:
    return _in_layer(name, "N")


def places(
    model: Any, named: Mapping[str, str], shapes: Shapes, arranged: Set[str], read: Read, file: str
) -> dict[str, Place]:
    """Where each of the original ``model``'s parameters is. One that is not quantized may have no known place.

    ``shapes`` are those of the file's tensors, of which each in ``arranged`` must be matched. ``named`` has the tensor
    that should hold a parameter, where its name tells.
    """
    parameters = {name: each.data for name, each in model.named_parameters(remove_duplicate=False)}
    whole = {name: stored for name, stored in named.items() if stored not in arranged}
    found = _match(
        {name: each for name, each in parameters.items() if name not in whole},
        {name: stored for name, stored in named.items() if name not in whole},
        {name: shapes[name] for name in arranged},
        functools.lru_cache(maxsize=2)(read),
    )
    used = {name for arrangement in found.values() for name, _ in arrangement.pieces}
    if unmatched := {named[name] for name in named.keys() - whole.keys() - found.keys()} | (arranged - used):
        raise NotRun(
            f"no arrangement of the original's weights gives {some(sorted(unmatched), 2)} in {file}. The file is "
            "damaged or made from other weights, or its converter changes these in a way that inferdiff does not know"
        )
    return {**found, **_unquantized(parameters, whole, shapes, read)}


def _unquantized(
    parameters: Mapping[str, Any], named: Mapping[str, str], shapes: Shapes, read: Read
) -> dict[str, Place]:
    """A form that is right in one layer must be right in all."""
    alike, found = defaultdict(list), dict[str, Place]()
    for name, stored in named.items():
        if math.prod(shapes[stored]) == parameters[name].numel():
            alike[_role_of(name)].append(name)

    def is_right(name: str, form: Callable[[Floats], Floats]) -> bool:
        values = _Unquantized(named[name], form).read(read, parameters[name])
        return same_values(values, parameters[name].float().cpu().numpy(), "bfloat16", 1e-6)

    for names in alike.values():
        if form := next((form for form in _FORMS if any(is_right(name, form) for name in names)), None):
            found |= {name: _Unquantized(named[name], form) for name in names}
    return found


def _match(
    parameters: Mapping[str, Any], named: Mapping[str, str], shapes: Shapes, read: Read
) -> dict[str, Arrangement]:
    alike = defaultdict(list)
    for name, parameter in parameters.items():
        if parameter.ndim in (2, 3):
            alike[_role_of(name), parameter.shape, _role_of(named.get(name, ""))].append(name)
    found: dict[str, Arrangement] = {}
    for names in alike.values():
        own = [named[names[0]]] if names[0] in named else []
        others = [each for each in shapes.keys() - named.values() if layer_of(each) == layer_of(names[0])]
        samples = {layer_of(name): parameters[name] for name in names[:: -(-len(names) // _LAYERS)]}
        for pool in filter(None, (own, others and [*own, *sorted(others)])):
            pool = [each for each in pool if _is_in_all(each, map(layer_of, names), shapes)]
            if arrangement := _arrangement(samples, pool, shapes, read):
                found |= {name: arrangement.in_layer(layer_of(name)) for name in names}
                break
    return found


def _is_in_all(name: str, layers: Any, shapes: Shapes) -> bool:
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
    """``samples`` has the original's matrix in a few layers. Of experts, the first one is looked at."""
    shape = tuple(next(iter(samples.values())).shape)

    def corner(values: Any) -> Any:
        return (values[0] if len(shape) == 3 else values)[:, :_COLUMNS]

    for transposed in (False, True):
        pieces = [
            (name, turned)
            for name in pool
            for turned in (False, True)
            if shapes[name][-1 - turned] == shape[-1 - transposed]
            and (len(shape) == 2 or shapes[name][:-2] == shape[:1])
        ]
        if not pieces:
            continue
        wanted = [corner(each.mT if transposed else each).float().cpu().numpy() for each in samples.values()]
        parts = [
            [corner(_stacked([(read(_in_layer(name, layer)), turned)], len(shape))).copy() for name, turned in pieces]
            for layer in samples
        ]
        rows = _rows(wanted, [np.concatenate(each) for each in parts], len(parts[0][0]) if None in samples else None)
        if rows is not None:
            owners = np.repeat(range(len(pieces)), [len(each) for each in parts[0]])
            used = np.unique(owners[rows])
            renumbered = np.cumsum(np.isin(owners, used)) - 1
            return Arrangement(tuple(pieces[each] for each in used), renumbered[rows], transposed)
    return None


def _rows(wanted: Sequence[Floats], stored: Sequence[Floats], first: int | None) -> Ints | None:
    """For each wanted row, the stored one. A matrix outside the layers is the ``first`` rows, and may be trimmed."""
    in_place = np.arange(min(len(wanted[0]), first or len(wanted[0])))
    if len(in_place) <= len(stored[0]) and _fits(wanted, stored, in_place):
        return in_place
    if first or len(wanted[0]) > len(stored[0]):
        return None
    ours, theirs = (np.hstack([_unit(each) for each in side]) for side in (wanted, stored))
    nearest = np.concatenate([(block @ theirs.T).argmax(-1) for block in np.array_split(ours, len(ours) // 1024 + 1)])
    live = nearest[ours.any(-1)]
    nearest[~ours.any(-1)] = np.abs(theirs).sum(-1).argmin()
    return nearest if len(np.unique(live)) == len(live) and _fits(wanted, stored, nearest) else None


def _fits(wanted: Sequence[Floats], stored: Sequence[Floats], rows: Ints) -> bool:
    """In one layer at least, since a fault may have spoiled the others. A scale must not have been folded in."""
    for ours, theirs in ((each[: len(rows)], other[rows]) for each, other in zip(wanted, stored, strict=True)):
        lengths = np.linalg.norm(ours, axis=-1)
        cosines = (_unit(ours) * _unit(theirs)).sum(-1)[lengths > 0.1 * np.median(lengths)]
        shared, own, other = (float(np.vdot(*pair)) for pair in ((ours, theirs), (ours, ours), (theirs, theirs)))
        if not len(cosines) or ((cosines > _ALIKE).mean() > 0.98 and shared < 1.05 * own and shared < 1.05 * other):
            return True
    return False


def _unit(rows: Floats) -> Floats:
    unit: Floats = np.nan_to_num(rows / np.linalg.norm(rows, axis=-1, keepdims=True).clip(min=1e-30))
    return unit
