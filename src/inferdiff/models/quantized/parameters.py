"""From the tensors that a checkpoint stores to its model's parameters, one parameter at a time.

transformers renames tensors as it loads them, and joins the experts' matrices. Its own rules for that are used here.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from inferdiff.core.errors import NotRun, first_line
from inferdiff.models.quantized.reader import Reader


class _Join(NamedTuple):
    """How one of transformers' rules makes parameters of several stored tensors."""

    rule: Any
    first_target: str
    parts: list[tuple[str, str]]
    """Each stored tensor, with the rule's pattern that it matches."""


class Parameters:
    """The dequantized parameters of a checkpoint, by their names in ``model``, which needs no weights."""

    def __init__(self, model: Any, reader: Reader) -> None:
        self._model = model
        self._reader = reader
        self.sources: dict[str, list[str]] = {}
        """For each parameter, the stored tensors that it is made of."""
        self.unused: list[str] = []
        self._joins: dict[str, _Join] = {}
        self._find_sources()
        self._share_sources_of_tied()

    def _find_sources(self) -> None:
        rules = get_model_conversion_mapping(self._model)
        known = self._model.state_dict()
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        if any(name.endswith(".experts.gate_up_proj") for name in known):
            converters += _plain_experts()
        by_pattern = {pattern: rule for rule in reversed(converters) for pattern in rule.source_patterns}
        for key in sorted(self._reader.names(), key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, self._model.base_model_prefix, known)
            if name in known and pattern:
                self._add_to_join(name, key, pattern, by_pattern[pattern])
            elif name in known:
                self.sources.setdefault(name, []).append(key)
            elif key in known:
                self.sources.setdefault(key, []).append(key)
            else:
                self.unused.append(key)

    def _add_to_join(self, name: str, key: str, pattern: str, rule: Any) -> None:
        parts = self._joins[name].parts if name in self._joins else []
        parts.append((key, pattern))
        for target_pattern in rule.target_patterns:  # several, where a tensor is split
            target = name.replace(rule.target_patterns[0], target_pattern)
            self.sources.setdefault(target, []).append(key)
            self._joins[target] = _Join(rule, name, parts)

    def _share_sources_of_tied(self) -> None:
        """A tied parameter is stored once, under any one of its names."""
        stored_name: dict[int, str] = {}
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            if name in self.sources:
                stored_name.setdefault(id(parameter), name)
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            if name not in self.sources and id(parameter) in stored_name:
                self.sources[name] = self.sources[stored_name[id(parameter)]]

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Each parameter with its values, and then the stored buffers, such as a router's bias."""
        parameters = [name for name, _ in self._model.named_parameters(remove_duplicate=False)]
        return ((name, self.value(name)) for name in dict.fromkeys([*parameters, *self.sources]))

    def value(self, name: str) -> torch.Tensor:
        if name not in self.sources:
            raise NotRun(f"inferdiff finds no tensor for {name} in the quantized checkpoint")
        key = self.sources[name][0]
        values = self._joined(name) if name in self._joins else self._reader.values(key)
        owner, _, attribute = name.rpartition(".")
        module = self._model.get_submodule(owner)
        if type(module).__name__ == "Conv1D" and self._reader.grid(key):  # it was quantized as a linear layer
            values = values.T
        shape = getattr(module, attribute).shape
        if values.shape != shape:
            raise NotRun(f"{name} has the shape {tuple(values.shape)}, where the model needs {tuple(shape)}")
        return values.contiguous()

    def _joined(self, name: str) -> torch.Tensor:
        rule, first, parts = self._joins[name]
        rule = copy.deepcopy(rule)
        for key, pattern in parts:
            rule.add_tensor(first, key, pattern, functools.partial(self._reader.values, key))
        try:
            made = rule.convert(first, model=self._model, config=self._model.config)[name]
        except (RuntimeError, KeyError) as error:
            raise NotRun(f"the stored tensors of {name} do not fit together ({first_line(error)})") from error
        joined: torch.Tensor = made[0] if isinstance(made, list) else made
        return joined


def _plain_experts() -> list[Any]:
    """Rules for experts under Qwen's names, which is how GPTQModel and llm-compressor store those of every model."""
    merge = loading.MergeModulelist(dim=0)
    gate_and_up = [".experts.*.gate_proj.weight", ".experts.*.up_proj.weight"]
    return [
        loading.WeightConverter(gate_and_up, ".experts.gate_up_proj", [merge, loading.Concatenate(dim=1)]),
        loading.WeightConverter(".experts.*.down_proj.weight", ".experts.down_proj", [merge]),
    ]
