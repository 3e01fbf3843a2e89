"""The parts in which a model is streamed, and how they share the memory that it may take."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from inferdiff.core.errors import NotRun
from inferdiff.core.words import size_in_words
from inferdiff.engines.transformers import releases

_LEAST_FOR_PASSES = 64_000_000
"""The bytes that passes may take under any cap. So few are lost among those of the process itself."""
_WHILE_READ = 10
"""The bytes that a weight takes while it is dequantized, widened or rounded."""
_MOST_FOR_WEIGHTS = 0.3
"""Weights are kept beyond need only within this share of the cap. Room for more passes saves whole sweeps."""
_FOR_OUTPUTS = 0.1
"""The share of the cap for what finished passes leave."""
_FOR_THE_VOCABULARY = 0.4
"""The share of the cap for the output layer, which runs when no other layer is loaded."""


class CapTooSmall(NotRun):
    """Not even one layer fits."""


class Layout:
    """Sorts a model's parameters into layers, experts, tables of the vocabulary, and the few that stay loaded."""

    def __init__(self, model: Any) -> None:
        self.config = releases.decoder_config(model.config)
        self.shapes: dict[str, torch.Tensor] = dict(model.named_parameters(remove_duplicate=False))
        """Each parameter's tensor on the meta device."""
        self.layers: dict[str, list[str]] = {}
        """By the name of each layer, in the order in which they run: its parameters, without its experts."""
        self.experts: dict[str, list[str]] = {}
        """By the name of each layer: its parameters that have one matrix for each expert."""
        for name, layer in _layers(model):
            experts = [f"{name}.{own}" for own in _stacked_experts(layer)]
            parameters = (f"{name}.{own}" for own, _ in layer.named_parameters(remove_duplicate=False))
            self.layers[name] = [parameter for parameter in parameters if parameter not in experts]
            self.experts[name] = experts
        in_layers = {name for names in (*self.layers.values(), *self.experts.values()) for name in names}
        self.tables = [name for name in _tables(model, self.config.vocab_size) if name not in in_layers]
        """The embeddings and the output layer."""
        self.resident = [name for name in self.shapes if name not in in_layers and name not in self.tables]

    def bytes_of(self, names: Iterable[str], wide: int = 0) -> int:
        """The bytes of these parameters, with a further ``wide`` bytes for each weight."""
        return sum(self.shapes[name].numel() * (self.shapes[name].itemsize + wide) for name in names)

    def one_expert(self, layer: str, wide: int = 0) -> int:
        return sum(self.bytes_of([name], wide) // len(self.shapes[name]) for name in self.experts[layer])

    @property
    def expert_count(self) -> int:
        return max((len(self.shapes[name]) for names in self.experts.values() for name in names), default=0)

    @property
    def largest_matrix(self) -> int:
        """The weights of the largest tensor that is read in one piece, apart from the vocabulary's."""
        whole = [self.shapes[name].numel() for names in self.layers.values() for name in names]
        of_experts = [self.shapes[name][0].numel() for names in self.experts.values() for name in names]
        return max([*whole, *of_experts], default=0)


@dataclass(frozen=True)
class Room:
    """How a cap is shared out. Sizes are in bytes."""

    cap: int
    keeps_wide: bool
    """Whether a layer is widened once for all passes of the truth. Otherwise each operation widens its own weights."""
    keeps_experts: bool
    """Whether all experts of a layer stay loaded. Otherwise passes wait for one expert after the other."""
    passes: int
    """For the activations of the passes of one sweep."""
    outputs: int
    vocabulary: int


def room_within(cap: int, layout: Layout, wide: int) -> Room:
    """Share out a cap. ``wide`` is the size of a weight in the truth's dtype. Raises ``CapTooSmall``."""

    def largest_layer(extra: int, *, with_all_experts: bool) -> int:
        def size(layer: str) -> int:
            experts = layout.experts[layer]
            of_experts = layout.bytes_of(experts, extra) if with_all_experts else layout.one_expert(layer, extra)
            return layout.bytes_of(layout.layers[layer], extra) + of_experts

        return max(map(size, layout.layers), default=0)

    always = layout.bytes_of(layout.resident) + _WHILE_READ * layout.largest_matrix
    weights = largest_layer(0, with_all_experts=False)
    if always + weights > cap:
        raise CapTooSmall(
            f"the reference needs {size_in_words(always + weights, round_up=True)} for one layer at a time, "
            f"and has {size_in_words(cap)}"
        )
    spare = min(_MOST_FOR_WEIGHTS * cap, cap - always)
    keeps_wide = largest_layer(wide, with_all_experts=False) <= spare
    keeps_experts = largest_layer(wide, with_all_experts=True) <= spare
    weights = largest_layer(wide if keeps_wide else 0, with_all_experts=keeps_experts)
    outputs = int(_FOR_OUTPUTS * cap)
    return Room(
        cap=cap,
        keeps_wide=keeps_wide,
        keeps_experts=keeps_experts or not layout.expert_count,
        passes=max(cap - always - weights - outputs, _LEAST_FOR_PASSES),
        outputs=outputs,
        vocabulary=int(_FOR_THE_VOCABULARY * cap),
    )


def _layers(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The members of the outermost lists of modules, with their names."""
    for name, child in module.named_children():
        is_a_list = isinstance(child, torch.nn.ModuleList)
        if isinstance(module, torch.nn.ModuleList) and child._modules and not is_a_list:
            yield prefix + name, child
        else:
            yield from _layers(child, f"{prefix}{name}.")


def _stacked_experts(layer: Any) -> Iterator[str]:
    for owner, module in layer.named_modules(remove_duplicate=False):
        # One that is not told the routing, as in Llama 4, multiplies by all of its experts at once.
        if "Experts" in type(module).__name__ and len(inspect.signature(module.forward).parameters) > 1:
            yield from (name for name, parameter in module.named_parameters(owner, False) if parameter.ndim == 3)


def _tables(model: Any, vocabulary: int) -> Iterator[str]:
    """The weights of the embeddings and linear layers that have a row for each token."""
    for name, module in model.named_modules(remove_duplicate=False):
        embeds_tokens = isinstance(module, torch.nn.Embedding) and len(module.weight) >= vocabulary
        scores_tokens = type(module) is torch.nn.Linear and module is model.get_output_embeddings()
        if embeds_tokens or scores_tokens:
            yield f"{name}.weight"
