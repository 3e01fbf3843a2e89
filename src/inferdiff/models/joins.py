"""A parameter that one of transformers' rules makes of stored tensors: stacked, joined, split or transposed."""

from __future__ import annotations

import copy
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from inferdiff.models.quantized.reader import Reader
from inferdiff.models.weight_source import ALL_ROWS, span_of

_ALONG_AN_AXIS = ("Chunk", "Concatenate", "Interleave")
_ROW_BY_ROW = ("Inkling2LoopDequantizeExperts", "Inkling2UnpadVocab")
"""Operations without an axis, in which a row of the result depends only on that row of each stored tensor."""
_LAST_NUMBER = re.compile(r"\.\d+\.(?!.*\.\d+\.)")


class Plan(NamedTuple):
    """How to get some rows of a parameter."""

    pieces: list[tuple[str, slice]]
    """The stored tensors to read, each with its rows."""
    combine: Callable[[list[torch.Tensor]], torch.Tensor]


class Join:
    def __init__(self, model: Any, reader: Reader, rule: Any, first_target: str) -> None:
        self._model = model
        self._reader = reader
        self._rule = rule
        self._first_target = first_target
        self._pattern_of: dict[str, str] = {}
        self._parts: dict[str, list[str]] = {pattern: [] for pattern in rule.source_patterns}
        self.targets = [first_target.replace(rule.target_patterns[0], pattern) for pattern in rule.target_patterns]
        """The parameters that it makes: several, where a tensor is split."""
        self.parts: list[str] = []
        """The stored tensors."""

    def add(self, part: str, pattern: str) -> None:
        """Add a stored tensor, which matches this one of the rule's patterns."""
        self.parts.append(part)
        self._parts[pattern].append(part)
        self._pattern_of[part] = pattern

    def plan(self, name: str, rows: slice) -> Plan:
        """The least that these rows of one of the ``targets`` need."""
        first, *others = self._rule.operations
        span = span_of(rows, self._shape(name)[0])
        may_transpose = not others and getattr(first, "check_dims", False)
        if may_transpose and self._reader.shape(self.parts[0]) == self._shape(name):
            return Plan([(self.parts[0], rows)], end_to_end)  # it is stored the right way round
        if _runs_along_rows(first, "MergeModulelist") and all(map(_keeps_rows, others)):
            return self._converting(name, [(part, ALL_ROWS) for stack in self._parts.values() for part in stack[span]])
        lengths = self._lengths()
        if lengths and all(map(_keeps_rows, (first, *others))):
            is_short = {part: length < self._shape(name)[0] for part, length in lengths.items()}
            return self._converting(name, [(part, ALL_ROWS if is_short[part] else span) for part in self.parts])
        if lengths and not others and _runs_along_rows(first, "Concatenate", "Chunk", "Split"):
            before = sum(self._shape(target)[0] for target in self.targets[: self.targets.index(name)])
            return Plan(_pieces_within(lengths, before + span.start, before + span.stop), end_to_end)
        whole = self._converting(name, [(part, ALL_ROWS) for part in self.parts])
        return Plan(whole.pieces, lambda tensors: whole.combine(tensors)[span].clone())

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """What the stored shapes make of each target. It is empty if the headers do not tell them."""
        stored = [self._reader.shape(part) for part in self.parts]
        if None in stored:
            return {}
        empty = [torch.empty(shape or (), device="meta") for shape in stored]
        made = self._convert(self.parts, empty)
        return {name: tuple(made[name].shape) for name in self.targets}

    def missing(self) -> list[str]:
        """The experts' tensors that a stack lacks."""
        if not _runs_along_rows(self._rule.operations[0], "MergeModulelist"):
            return []
        count = self._shape(self._first_target)[0]
        short = [stack for stack in self._parts.values() if 0 < len(stack) < count]
        needed = {_LAST_NUMBER.sub(f".{number}.", stack[0]) for stack in short for number in range(count)}
        return sorted(needed - self._pattern_of.keys())

    def odd_part(self) -> str:
        """The stored tensor whose shape is the rarest among its like."""
        kinds = {part: (self._pattern_of[part], self._reader.shape(part)) for part in self.parts}
        counts = Counter(kinds.values())
        return min(self.parts, key=lambda part: counts[kinds[part]])

    def _shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._model.get_parameter_or_buffer(name).shape)

    def _lengths(self) -> dict[str, int]:
        """The rows of each stored tensor, in the order of the rule. It is empty if the headers do not tell them."""
        shapes = {part: self._reader.shape(part) for parts in self._parts.values() for part in parts}
        return {} if None in shapes.values() else {part: shape[0] if shape else 0 for part, shape in shapes.items()}

    def _converting(self, name: str, pieces: list[tuple[str, slice]]) -> Plan:
        return Plan(pieces, lambda tensors: self._convert([part for part, _ in pieces], tensors)[name])

    def _convert(self, parts: list[str], tensors: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Apply the rule. It empties ``tensors``, so that the rule can free each once it is used."""
        rule = copy.deepcopy(self._rule)
        for part in parts:
            rule.add_tensor(self._first_target, part, self._pattern_of[part], tensors.pop(0))
        made = rule.convert(self._first_target, model=self._model, config=self._model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}


def end_to_end(tensors: list[torch.Tensor]) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def _pieces_within(lengths: dict[str, int], start: int, stop: int) -> list[tuple[str, slice]]:
    """The rows of each tensor that lie between ``start`` and ``stop``, if the tensors are put end to end."""
    pieces = []
    for part, length in lengths.items():
        if start < length and stop > 0:
            pieces.append((part, slice(max(start, 0), min(stop, length))))
        start -= length
        stop -= length
    return pieces


def _runs_along_rows(operation: Any, *kinds: str) -> bool:
    return type(operation).__name__ in kinds and operation.dim == 0


def _keeps_rows(operation: Any) -> bool:
    """Whether the operation makes each row of its result from that row of its inputs."""
    kind = type(operation).__name__
    if kind == "Transpose":
        return bool(operation.dim0 > 0 and operation.dim1 > 0)
    return kind in _ROW_BY_ROW or (kind in _ALONG_AN_AXIS and operation.dim > 0)
