"""Where each of an original's parameters is in a GGUF file, for any architecture."""

from __future__ import annotations

from typing import Any

import gguf

from inferdiff.core.errors import NotRun
from inferdiff.models import matching
from inferdiff.models.gguf.file import GgufFile
from inferdiff.models.gguf.layout import ARCHITECTURES, Layout, Placement, architecture_named
from inferdiff.models.matching import Place

EMBEDDING = "token_embd.weight"
OUTPUT = "output.weight"


def places_in(file: GgufFile, model: Any) -> dict[str, Place]:
    """The place of each parameter. An unquantized one of unknown form has none.

    ``model`` needs its weights unless its layout ``is_known``.
    """
    return known_places(file, model) if is_known(model.config) else _matched(file, model)


def is_known(config: Any) -> bool:
    return config.model_type in ARCHITECTURES


def known_places(file: GgufFile, model: Any) -> dict[str, Place]:
    """The place of each parameter in a known layout. An output layer that the file lacks is its embedding."""
    layout = Layout(model.config)
    places: dict[str, Place] = {}
    for name, _ in model.named_parameters(remove_duplicate=False):
        place = layout.place(name)
        if place.name == OUTPUT and OUTPUT not in file.tensors:
            place = Placement(EMBEDDING)
        if place.name not in file.tensors:
            raise NotRun(f"{file.path.name} has no tensor {place.name}")
        places[name] = place
    return places


def names_in(file: GgufFile, model: Any) -> dict[str, str]:
    """The file's tensor for each parameter, where the gguf package knows its name."""
    architecture = architecture_named(file.architecture)
    if architecture is None:
        raise NotRun(f"this release of the gguf package does not know {file.architecture}: pip install -U gguf")
    name_map = gguf.get_tensor_name_map(architecture, file.setting("block_count", 0))
    tensors = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if tensor := _tensor_for(name, file, name_map, model.base_model_prefix):
            tensors[name] = tensor
        elif parameter is model.get_input_embeddings().weight and EMBEDDING in file.tensors:
            tensors[name] = EMBEDDING
    if head := _head_of(model):
        tensors[head] = OUTPUT if OUTPUT in file.tensors else EMBEDDING
    return tensors


def _tensor_for(parameter: str, file: GgufFile, name_map: gguf.TensorNameMap, prefix: str) -> str | None:
    """The file's tensor for one parameter, under any spelling that the converter may have given its name."""
    as_converted = (
        parameter.replace("language_model.", "")
        .replace(".dt_bias", ".dt_proj.bias")
        .replace("score_correction_bias", "score_correction.bias")
    )
    for spelling in (parameter, as_converted, parameter.removeprefix(f"{prefix}.")):
        mapped = name_map.get_name(spelling, try_suffixes=(".weight", ".bias"))
        if not mapped:
            continue
        for tensor in (mapped, f"{mapped}.weight"):
            if tensor in file.tensors:
                return tensor
    return None


def _matched(file: GgufFile, model: Any) -> dict[str, Place]:
    """The place of each parameter in an unknown layout, from the values of the weights."""
    used = {name: tensor for name, tensor in file.tensors.items() if int(matching.layer_of(name) or 0) < file.layers}
    shapes = {name: tuple(map(int, tensor.shape[::-1])) for name, tensor in used.items()}
    rounded = {name for name, tensor in used.items() if tensor.tensor_type.name != "F32"}
    named = names_in(file, model)
    head = head_without_tensor(file, model)
    if head is not None:
        del named[head]
    places = matching.places(model, named, shapes, rounded, file.values, file.path.name)
    if head is not None:
        weight = model.get_input_embeddings().weight
        embedding = next(name for name, parameter in model.named_parameters() if parameter is weight)
        if embedding in places:
            places[head] = places[embedding]
    return places


def head_without_tensor(file: GgufFile, model: Any) -> str | None:
    """The name of the output layer's weight, if the file has none. llama.cpp then uses the embedding for it."""
    head = _head_of(model)
    return head if OUTPUT not in file.tensors and EMBEDDING in file.tensors else None


def _head_of(model: Any) -> str | None:
    """The name of the output layer's weight."""
    for name, module in model.named_modules():
        if module is model.get_output_embeddings():
            return f"{name}.weight"
    return None
