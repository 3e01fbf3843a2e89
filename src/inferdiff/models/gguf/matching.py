"""Find the layout of a model type that is not in the table, from the values of the original's weights.

Each parameter is tried with the rearrangements of all known layouts. One that gives the original's values in one layer
must then hold in every layer, so that a fault in another layer is laid to the file.
"""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict

import torch

from inferdiff.core.errors import NotRun
from inferdiff.core.words import some
from inferdiff.models.artifact import same_values
from inferdiff.models.gguf.layouts import LAYOUTS
from inferdiff.models.gguf.mapping import FileMapping
from inferdiff.models.gguf.names import layer_of, role_of
from inferdiff.models.gguf.place import Place
from inferdiff.models.gguf.rearrangements import Rearrangement
from inferdiff.models.weight_source import ALL_ROWS, WeightSource

_LAYERS = 4
"""How many layers the matching looks at."""
_TOKENS = 4096
"""How many rows of a vocabulary it looks at."""
_ALIKE = 0.6
"""The least cosine between a row and its quantized self. One bit a weight keeps about 0.8."""


def matched_places(mapping: FileMapping, original: WeightSource, file: str) -> dict[str, Place]:
    """The place of each parameter that the values prove. One that the file holds in float32 may have none."""
    alike = defaultdict(list)
    for name, place in mapping.stored.items():
        alike[role_of(name), mapping.parameters[name].shape, role_of(place.name)].append(name)
    places: dict[str, Place] = {}
    for names in alike.values():
        rearrangements = _best_rearrangements(mapping, original, names)
        if rearrangements is not None:
            places |= {name: mapping.place(name, rearrangements) for name in names}
    places = {name: place for name, place in places.items() if mapping.fits(name, place)}
    if unmatched := [name for name in mapping.unused(places) if mapping.tensors[name].tensor_type.name != "F32"]:
        raise NotRun(
            f"no arrangement of the original's weights gives {some(unmatched, 2)} in {file}. The file is damaged or "
            "made from other weights, or its converter changes these in a way that inferdiff does not know"
        )
    return places


def _best_rearrangements(
    mapping: FileMapping, original: WeightSource, names: list[str]
) -> tuple[Rearrangement, ...] | None:
    """Those that come nearest to the original, for one parameter of each layer. ``None`` if none gives its values."""
    candidates = _candidates(mapping, names[0])
    for name in names[:: math.ceil(len(names) / _LAYERS)]:
        places = {candidate: mapping.place(name, candidate) for candidate in candidates}
        rows = _sample(name, mapping.parameters[name].shape)
        is_the_embedding_again = name == mapping.head_without_tensor
        expected = original.read(name, rows).float()
        errors = {}
        for candidate, place in places.items():
            if mapping.fits(name, place):
                errors[candidate] = 0.0 if is_the_embedding_again else _error(expected, place, rows)
        best = min(errors, key=errors.__getitem__, default=())
        if errors.get(best, math.inf) < math.inf:
            return best
    return None


def _candidates(mapping: FileMapping, name: str) -> list[tuple[Rearrangement, ...]]:
    """What each known layout would do to this parameter, beginning with nothing."""
    parameter = mapping.parameters[name]
    stored = mapping.stored[name]
    candidates: list[tuple[Rearrangement, ...]] = [()]
    for layout in LAYOUTS.values():
        with contextlib.suppress(AttributeError, TypeError):  # it needs a field that this config lacks
            candidates.append(tuple(step for step in layout.rearrangements if step(parameter, stored) is not stored))
    return list(dict.fromkeys(candidates))


def _sample(name: str, shape: tuple[int, ...]) -> slice:
    """The rows to compare: the first expert, the start of a vocabulary, and all of any other tensor."""
    if len(shape) == 3 and shape[1] > 1:
        return slice(0, 1)
    return slice(0, _TOKENS) if len(shape) == 2 and layer_of(name) is None else ALL_ROWS


def _error(expected: torch.Tensor, place: Place, rows: slice) -> float:
    """How far the place's values are from the expected ones. It is infinite unless storing explains that."""
    actual = place.read(rows).float()
    if actual.ndim > 1:
        expected = expected[: len(actual)]  # a vocabulary may be trimmed
    if any(tensor.is_quantized for tensor in place.tensors):
        is_right = _are_alike(expected.flatten(0, -2), actual.flatten(0, -2))
    else:
        is_right = same_values(actual.numpy(), expected.numpy(), "bfloat16", 1e-6)
    return float((actual - expected).norm()) if is_right else math.inf


def _are_alike(expected: torch.Tensor, actual: torch.Tensor) -> bool:
    """Whether nearly all rows point the same way, and no scale has been folded in."""
    lengths = expected.norm(dim=-1)
    cosines = torch.cosine_similarity(expected, actual, dim=-1, eps=1e-30)[lengths > 0.1 * lengths.median()]
    if not len(cosines):
        return True
    shared = float((expected * actual).sum())
    same_scale = all(shared < 1.05 * float(matrix.square().sum()) for matrix in (expected, actual))
    return bool((cosines > _ALIKE).float().mean() > 0.98) and same_scale
