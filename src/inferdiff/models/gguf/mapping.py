"""The place of each of a model's parameters in a GGUF file, from the names and shapes of both."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from inferdiff.core.words import some
from inferdiff.models.gguf.file import GgufFile
from inferdiff.models.gguf.names import EMBEDDING, OUTPUT, layer_of, tensors_for
from inferdiff.models.gguf.place import Parameter, Place
from inferdiff.models.gguf.rearrangements import Rearrangement
from inferdiff.models.gguf.tensor import StoredTensor

_SPLIT = {
    "experts.gate_up_proj": [("ffn_gate_up_exps",), ("ffn_gate_exps", "ffn_up_exps")],
    "shared_mlp.input_linear.weight": [("ffn_gate_shexp", "ffn_up_shexp"), ("ffn_gate", "ffn_up"), ("ffn_up_shexp",)],
    "in_proj_qkvz.weight": [("attn_qkv", "attn_gate"), ("ssm_in",)],
}
"""Parameters that a file holds in parts, one below the other, with each way in which converters have written them."""
_JOINED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
"""Tensors that may hold several parameters, one below the other, with the names that those would have alone."""
_STACKED = {"altup_projections": "altup_proj.weight", "altup_unembed_projections": "altup_unembd_proj.weight"}
"""Lists of modules whose weights a file holds in one tensor."""
_ROPE_TABLES = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
"""The converter computes these from the config."""
_VOCABULARIES = (EMBEDDING, OUTPUT, "per_layer_token_embd.weight")
"""The converter may trim the rows that no token has."""


class FileMapping:
    """Finds the parameters of ``model``, which needs no weights, in a file."""

    def __init__(self, file: GgufFile, model: Any) -> None:
        self.config = model.config.get_text_config(decoder=True)
        self.parameters = {name: Parameter(name, shape, self.config) for name, shape in _shapes_for_text(model).items()}
        """All that generating text needs."""
        self.tensors = {name: tensor for name, tensor in file.tensors.items() if _is_a_weight(name, file.layers)}
        """All of the file's that are weights of the model."""
        self._first_names = _first_names(model)
        self.stored = self._by_names(model)
        """The stored values of each parameter, before any rearrangement is undone."""
        self.head_without_tensor = head_of(model) if OUTPUT not in self.tensors else None
        """The name of the output layer's weight, if the file has none. llama.cpp then uses the embedding for it."""

    def places(self, rearrangements: Iterable[Rearrangement]) -> dict[str, Place]:
        """The place of each parameter that has one."""
        return {name: self.place(name, rearrangements) for name in self.stored}

    def place(self, name: str, rearrangements: Iterable[Rearrangement]) -> Place:
        parameter = self.parameters[name]
        place = self.stored[name]
        for rearrangement in rearrangements:
            place = rearrangement(parameter, place)
        if name.endswith(".A_log"):
            place = place.then(lambda values: (-values).log(), keeps_rows=True)
        return _reshaped(place, parameter.shape)

    def is_tied(self, name: str) -> bool:
        """Whether this is a further name of another parameter."""
        return self._first_names[name] != name

    def fits(self, name: str, place: Place) -> bool:
        """Whether the place gives the parameter's shape."""
        expected = self.parameters[name].shape
        actual = place.shape()
        if actual and place.name in _VOCABULARIES:
            return actual[1:] == expected[1:] and actual[0] <= expected[0]
        return actual == expected

    def misfit(self, places: Mapping[str, Place]) -> str | None:
        """Why these places are not the whole of both the model and the file. ``None`` if they are."""
        if unfilled := sorted(self.parameters.keys() - places.keys()):
            return f"the file has no tensor for {some(unfilled, 2)}"
        for name, place in places.items():
            if not self.fits(name, place):
                shapes = " and ".join(f"{tensor.name} has the shape {tensor.shape}" for tensor in place.tensors)
                return f"{shapes}, where the model needs {self.parameters[name].shape} for {name}"
        if unused := self.unused(places):
            return f"the model has no parameter for {some(unused, 2)}"
        return self._used_twice(places)

    def unused(self, places: Mapping[str, Place]) -> list[str]:
        return sorted(self.tensors.keys() - {tensor.name for place in places.values() for tensor in place.tensors})

    def _used_twice(self, places: Mapping[str, Place]) -> str | None:
        taken: Counter[tuple[StoredTensor, ...]] = Counter()
        for name, place in places.items():
            if place.name not in _VOCABULARIES and not self.is_tied(name):
                taken[place.tensors] += math.prod(self.parameters[name].shape)
        for tensors, count in taken.items():
            held = sum(tensor.n_elements for tensor in tensors)
            if count != held:
                return f"{tensors[0].name} has {held:,} weights, where the model needs {count:,}"
        return None

    def _by_names(self, model: Any) -> dict[str, Place]:
        parts = self._parts_of_joined_tensors()
        named = tensors_for(self.parameters, self.tensors.keys() | parts.keys())
        places = {}
        sharing: dict[str, dict[int, Parameter]] = defaultdict(dict)
        for name, parameter in self.parameters.items():
            if place := self._split(parameter) or self._stacked(name):
                places[name] = place
            elif named.get(name) in self.tensors:
                places[name] = Place((self.tensors[named[name]],))
            elif name in named:
                joined, position = parts[named[name]]
                sharing[joined][position] = parameter
        for joined, parameters in sharing.items():
            places |= _one_below_the_other(self.tensors[joined], [parameters[at] for at in sorted(parameters)])
        return places | self._vocabularies(model)

    def _vocabularies(self, model: Any) -> dict[str, Place]:
        """The places of the embedding and the output layer."""
        if EMBEDDING not in self.tensors:
            return {}
        embedding = model.get_input_embeddings().weight
        parameters = model.named_parameters(remove_duplicate=False)
        places = {name: Place((self.tensors[EMBEDDING],)) for name, weight in parameters if weight is embedding}
        if head := head_of(model):
            places[head] = Place((self.tensors.get(OUTPUT, self.tensors[EMBEDDING]),))
        return places

    def _parts_of_joined_tensors(self) -> dict[str, tuple[str, int]]:
        """For each part that a tensor may have, that tensor and the part's position in it."""
        parts: dict[str, tuple[str, int]] = {}
        for name in self.tensors:
            for joined, members in _JOINED.items():
                if f".{joined}." in name:
                    parts |= {name.replace(joined, member): (name, at) for at, member in enumerate(members)}
        return parts

    def _stacked(self, name: str) -> Place | None:
        """The place of a parameter that the file holds in one tensor with its siblings."""
        for modules, stack in _STACKED.items():
            if f".{modules}." in name and stack in self.tensors:
                return Place((self.tensors[stack],), lambda values: values[layer_of(name)].clone(), keeps_rows=False)
        return None

    def _split(self, parameter: Parameter) -> Place | None:
        """The place of a parameter that the file holds in several tensors."""

        def stored(*names: str) -> tuple[StoredTensor, ...]:
            """All of these tensors of the parameter's layer, or none."""
            whole_names = [parameter.in_its_layer(name) for name in names]
            return tuple(self.tensors[name] for name in whole_names) if set(whole_names) <= self.tensors.keys() else ()

        if parameter.name.endswith(".kv_b_proj.weight") and (halves := stored("attn_k_b.weight", "attn_v_b.weight")):
            return Place(halves, lambda keys, values: torch.cat([keys.mT, values], 1).flatten(0, 1), keeps_rows=False)
        name = parameter.name.removesuffix("_bias")
        suffix = "weight" if name == parameter.name else "bias"
        ways = (way for ending, ways in _SPLIT.items() if name.endswith(f".{ending}") for way in ways)
        for way in ways:
            if tensors := stored(*(f"{part}.{suffix}" for part in way)):
                return _joined(tensors, axis=1 if ".experts." in name else 0)
        return None


def head_of(model: Any) -> str | None:
    """The name of the output layer's weight."""
    head = model.get_output_embeddings()
    return next((f"{name}.weight" for name, module in model.named_modules() if module is head), None)


def _is_a_weight(tensor: str, layers: int) -> bool:
    """Whether a tensor is neither a table of RoPE, nor of a layer that only predicts further tokens."""
    is_for_drafts = tensor.startswith("blk.") and (layer_of(tensor) or 0) >= layers
    return not is_for_drafts and not tensor.endswith(_ROPE_TABLES)


def _shapes_for_text(model: Any) -> dict[str, tuple[int, ...]]:
    """The shapes of the parameters and stored buffers, without those for images and sound: they are in another file."""
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    if model.config.is_encoder_decoder or model.config.get_text_config(decoder=True) is model.config:
        return shapes
    for_text = (model.get_decoder(), model.get_output_embeddings())
    prefixes = tuple(f"{name}.".lstrip(".") for name, module in model.named_modules() if module in for_text)
    return {name: shape for name, shape in shapes.items() if name.startswith(prefixes)}


def _first_names(model: Any) -> dict[str, str]:
    """For each name of a tensor, its first one. A tied tensor has several."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in model.state_dict(keep_vars=True).items()}


def _joined(tensors: tuple[StoredTensor, ...], axis: int) -> Place:
    if len(tensors) == 1:
        return Place(tensors)
    return Place(tensors, lambda *parts: torch.cat(parts, axis), keeps_rows=axis > 0)


def _one_below_the_other(tensor: StoredTensor, parameters: list[Parameter]) -> dict[str, Place]:
    def rows(start: int, count: int) -> Place:
        return Place((tensor,), lambda values: values[start : start + count].clone(), keeps_rows=False)

    places = {}
    start = 0
    for parameter in parameters:
        places[parameter.name] = rows(start, parameter.shape[0])
        start += parameter.shape[0]
    return places


def _reshaped(place: Place, shape: tuple[int, ...]) -> Place:
    """The converter adds and drops axes of length one, and stores some vectors by groups."""
    stored = place.shape()
    if stored is None or stored == shape or math.prod(stored) != math.prod(shape):
        return place
    has_the_same_axes = [size for size in stored if size > 1] == [size for size in shape if size > 1]
    if has_the_same_axes or len(shape) == 1:
        return place.then(lambda values: values.reshape(shape), keeps_rows=False)
    return place
