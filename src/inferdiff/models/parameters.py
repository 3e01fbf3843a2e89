"""From the tensors that a checkpoint stores to its model's parameters, one parameter at a time.

transformers renames tensors as it loads them, and joins the experts' matrices. Its own rules for that are used here.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from inferdiff.core.errors import UsageError, first_line
from inferdiff.core.failures import out_of_memory
from inferdiff.models.joins import Join, Plan, end_to_end
from inferdiff.models.quantized.reader import Reader
from inferdiff.models.stored_tensors import require_whole
from inferdiff.models.weight_source import ALL_ROWS


class Parameters:
    """The parameters and buffers that a checkpoint stores, by their names in ``model``, which needs no weights."""

    def __init__(self, model: Any, reader: Reader) -> None:
        self._model = model
        self._reader = reader
        self._known: dict[str, torch.Tensor] = model.state_dict(keep_vars=True)
        self.sources: dict[str, list[str]] = {}
        """For each parameter, the stored tensors that it is made of."""
        self._unused: list[str] = []
        self._joins: dict[str, Join] = {}
        self._stored_as: dict[str, str] = {}
        """For a tied parameter that is not stored under its own name, the name that it is stored under."""
        self._find_sources()
        self._share_sources_of_tied()

    def _find_sources(self) -> None:
        rules = get_model_conversion_mapping(self._model)
        known = self._known
        prefix = self._model.base_model_prefix
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        if self._reader.is_quantized and any(name.endswith(".experts.gate_up_proj") for name in known):
            converters += _plain_experts()
        by_pattern = {pattern: rule for rule in reversed(converters) for pattern in rule.source_patterns}
        for key in sorted(self._reader.names(), key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, known)
            if name in known and pattern:
                self._join_of(name, by_pattern[pattern]).add(key, pattern)
            elif name in known:
                self.sources.setdefault(name, []).append(key)
            elif key in known:
                self.sources.setdefault(key, []).append(key)
            elif not (self._reader.is_quantized and key.endswith(".bias")):  # auto-gptq adds biases of zeros
                self._unused.append(name)

    def _join_of(self, name: str, rule: Any) -> Join:
        if name not in self._joins:
            join = Join(self._model, self._reader, rule, name)
            self._joins |= dict.fromkeys(join.targets, join)
            self.sources |= dict.fromkeys(join.targets, join.parts)
        return self._joins[name]

    def _share_sources_of_tied(self) -> None:
        """A tied parameter is stored once, under any one of its names."""
        stored_name: dict[int, str] = {}
        for name, tensor in self._known.items():
            if name in self.sources:
                stored_name.setdefault(id(tensor), name)
        for name, tensor in self._known.items():
            if name not in self.sources and id(tensor) in stored_name:
                self._stored_as[name] = stored_name[id(tensor)]
                self.sources[name] = self.sources[self._stored_as[name]]

    def require_whole(self) -> None:
        """Raise ``UsageError`` unless the headers show all of the model's tensors in their shapes, and no others."""
        optional = getattr(self._model, "_keys_to_ignore_on_load_missing", None) or ()
        absent = (name for name in self._known if name not in self.sources)
        missing = [name for name in absent if not any(re.search(pattern, name) for pattern in optional)]
        shapes: dict[str, tuple[int, ...]] = {}
        for join in dict.fromkeys(self._joins.values()):
            missing += join.missing()
            if not join.missing():
                with self._fitting(join):
                    shapes |= join.shapes()
        for name in self.sources.keys() - self._joins.keys() - self._stored_as.keys():
            shape = self._reader.shape(self.sources[name][0])
            if shape is not None:
                shapes[name] = shape[::-1] if self._is_transposed(name) else shape
        needed = {name: tuple(tensor.shape) for name, tensor in self._known.items()}
        mismatched = [(name, shape, needed[name]) for name, shape in shapes.items() if shape != needed[name]]
        report = {"mismatched_keys": mismatched, "missing_keys": missing, "unexpected_keys": self._unused}
        require_whole(self._reader.folder, self._model, report)

    def plan(self, name: str, rows: slice = ALL_ROWS) -> Plan:
        name = self._stored_as.get(name, name)
        key = self.sources[name][0]
        if name in self._joins:
            return self._joins[name].plan(name, rows)
        if self._is_transposed(name):
            return Plan([(key, ALL_ROWS)], lambda tensors: tensors[0].T[rows])
        return Plan([(key, rows)], end_to_end)

    def read(self, name: str, rows: slice = ALL_ROWS, device: str = "cpu") -> torch.Tensor:
        pieces, combine = self.plan(name, rows)
        tensors = [self._reader.values(key, its_rows, device) for key, its_rows in pieces]
        with self._fitting(self._joins[name]) if name in self._joins else contextlib.nullcontext():
            values = combine(tensors)
        needed = tuple(self._known[name].shape)
        if rows != ALL_ROWS:
            needed = (len(range(needed[0])[rows]), *needed[1:])
        if values.shape != needed:  # some formats tell a shape only once they are dequantized
            raise UsageError(
                f"The weights of {self._reader.folder} disagree with its config.json: "
                f"{name} has the shape {tuple(values.shape)}, where the config needs {needed}."
            )
        return values.contiguous()

    def _is_transposed(self, name: str) -> bool:
        """Whether it is one of GPT-2's matrices, and was quantized as a linear layer."""
        if self._known[name].ndim != 2 or not self._reader.grid(self.sources[name][0]):
            return False
        return type(self._model.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D"

    @contextlib.contextmanager
    def _fitting(self, join: Join) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, KeyError, ValueError, IndexError) as error:
            if out_of_memory(error):
                raise
            raise UsageError(
                f"The stored tensors of {join.targets[0]} in {self._reader.folder} do not fit together, "
                f"such as {join.odd_part()} ({first_line(error)})."
            ) from error


def _plain_experts() -> list[Any]:
    """Rules for experts under Qwen's names, which is how GPTQModel and llm-compressor store those of every model."""
    merge = loading.MergeModulelist(dim=0)
    gate_and_up = [".experts.*.gate_proj.weight", ".experts.*.up_proj.weight"]
    return [
        loading.WeightConverter(gate_and_up, ".experts.gate_up_proj", [merge, loading.Concatenate(dim=1)]),
        loading.WeightConverter(".experts.*.down_proj.weight", ".experts.down_proj", [merge]),
    ]
