"""Find how a converter has arranged each of a model's matrices, from their values.

Converters transpose matrices, split or join them, and reorder their rows. No table says which here. The rows of the
file are matched with the original's, in a few layers at once, and that arrangement must then hold in every layer and
for every expert. An arrangement that the engine does not expect still shows, in the engine's output.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from inferdiff.core.trace import Floats, Ints

Read = Callable[[str], Floats]
_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")
_LAYERS, _COLUMNS = 4, 512
"""How many of them the matching looks at."""
_ALIKE = 0.6
"""The least cosine between a row and its quantized self. One bit a weight keeps about 0.8."""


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


def role_of(name: str) -> str:
    return _in_layer(name, "N")


def match(
    parameters: Mapping[str, Any], named: Mapping[str, str], shapes: Mapping[str, tuple[int, ...]], read: Read
) -> dict[str, Arrangement]:
    """The arrangement of those of the original's ``parameters`` that have one.

    ``shapes`` are those of the file's matrices. ``named`` has the one that should hold a parameter, if that is known.
    """
    alike = defaultdict(list)
    for name, parameter in parameters.items():
        if parameter.ndim in (2, 3):
            alike[role_of(name), parameter.shape, role_of(named.get(name, ""))].append(name)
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


def _is_in_all(name: str, layers: Any, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    return all(shapes.get(_in_layer(name, layer)) == shapes[name] for layer in layers)


def _in_layer(name: str, layer: str | None) -> str:
    return _LAYER.sub(layer, name, count=1) if layer else name


def _stacked(pieces: Sequence[tuple[Floats, bool]], dimensions: int) -> Floats:
    turned = [values.swapaxes(-1, -2) if transposed else values for values, transposed in pieces]
    turned = [values.reshape(-1, values.shape[-1]) if dimensions == 2 else values for values in turned]
    return np.concatenate(turned, axis=-2) if len(turned) > 1 else turned[0]


def _arrangement(
    samples: Mapping[str | None, Any], pool: Collection[str], shapes: Mapping[str, tuple[int, ...]], read: Read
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
