"""From the tensors that a checkpoint stores to its model's parameters, one parameter at a time.

transformers renames tensors as it loads them, and joins the experts' matrices. Its own rules for that are used here.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from inferdiff.core.errors import NotRun, first_line
from inferdiff.models.quantized.reader import Reader


class Parameters:
    def __init__(self, model: Any, reader: Reader) -> None:
        """``model`` needs no weights."""
        self._model, self._reader = model, reader
        rules, known = get_model_conversion_mapping(model), model.state_dict()
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        joins = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        joins += _plain_experts() if any(name.endswith(".experts.gate_up_proj") for name in known) else []
        by_pattern = {pattern: rule for rule in reversed(joins) for pattern in rule.source_patterns}
        self.sources: dict[str, list[str]] = {}
        """For each parameter, the stored tensors that it is made of."""
        self.unused: list[str] = []
        self._joins: dict[str, tuple[Any, str, list[tuple[str, str]]]] = {}
        for key in sorted(reader.names(), key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, joins, model.base_model_prefix, known)
            if name not in known and key in known:
                name, pattern = key, None
            if name not in known:
                self.unused.append(key)
                continue
            parts = self._joins[name][2] if name in self._joins else []
            targets = by_pattern[pattern].target_patterns if pattern else [name]
            for target in (name.replace(targets[0], each) for each in targets):  # several, where one is split
                self.sources.setdefault(target, []).append(key)
                if pattern:
                    self._joins[target] = by_pattern[pattern], name, parts
            parts += [(key, pattern)] if pattern else []
        first: dict[int, str] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if name in self.sources:
                first.setdefault(id(parameter), name)
        for name, parameter in model.named_parameters(remove_duplicate=False):  # a tied one is stored once
            if name not in self.sources and id(parameter) in first:
                self.sources[name] = self.sources[first[id(parameter)]]

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        """With the stored buffers, such as a router's bias."""
        parameters = [name for name, _ in self._model.named_parameters(remove_duplicate=False)]
        return ((name, self.value(name)) for name in dict.fromkeys([*parameters, *self.sources]))

    def value(self, name: str) -> torch.Tensor:
        if name not in self.sources:
            raise NotRun(f"inferdiff finds no tensor for {name} in the quantized checkpoint")
        key, (owner, _, attribute) = self.sources[name][0], name.rpartition(".")
        values, module = (
            self._joined(name) if name in self._joins else self._reader.values(key),
            self._model.get_submodule(owner),
        )
        if type(module).__name__ == "Conv1D" and self._reader.grid(key):  # it was quantized as a linear layer
            values = values.T
        if values.shape != (shape := getattr(module, attribute).shape):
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
    """GPTQModel and llm-compressor store every model's experts under the names that Qwen has for them."""
    merge, stored = loading.MergeModulelist(dim=0), ".experts.*.{}_proj.weight".format
    return [
        loading.WeightConverter(
            [stored("gate"), stored("up")], ".experts.gate_up_proj", [merge, loading.Concatenate(dim=1)]
        ),
        loading.WeightConverter(stored("down"), ".experts.down_proj", [merge]),
    ]
