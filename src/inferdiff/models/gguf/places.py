"""Where each of an original's parameters is in a GGUF file, for any architecture."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import gguf
import numpy as np

from inferdiff.core.errors import NotRun
from inferdiff.core.trace import Floats
from inferdiff.core.words import some
from inferdiff.models import matching
from inferdiff.models.artifact import same_values
from inferdiff.models.gguf.file import GgufFile
from inferdiff.models.gguf.layout import ARCHITECTURES, Layout, Placement

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
_FORMS: tuple[Callable[[Floats], Floats], ...] = (lambda x: x, lambda x: x - 1, lambda x: np.log(-x))
"""They undo what the converter does to unquantized tensors: it adds one to some norms, and stores -exp(A_log)."""


class Place(Protocol):
    @property
    def name(self) -> str: ...
    def read(self, read: matching.Read, original: Any) -> Floats: ...


@dataclass(frozen=True)
class _Unquantized:
    name: str
    form: Callable[[Floats], Floats]

    def read(self, read: matching.Read, original: Any) -> Floats:
        with np.errstate(invalid="ignore", divide="ignore"):
            return self.form(read(self.name)).reshape(original.shape)


def places_in(file: GgufFile, model: Any) -> dict[str, Place]:
    """``model`` needs its weights unless ``is_known``. An unquantized parameter of unknown form has no place."""
    return known_places(file, model) if is_known(model.config) else _matched(file, model)


def is_known(config: Any) -> bool:
    return config.model_type in ARCHITECTURES


def known_places(file: GgufFile, model: Any) -> dict[str, Place]:
    """An output layer that the file lacks is its embedding."""
    layout, found = Layout(model.config), dict[str, Place]()
    for name, _ in model.named_parameters(remove_duplicate=False):
        place = layout.place(name)
        found[name] = place = Placement(EMBEDDING) if place.name == OUTPUT and OUTPUT not in file.tensors else place
        if place.name not in file.tensors:
            raise NotRun(f"{file.path.name} has no tensor {place.name}")
    return found


def names_in(file: GgufFile, model: Any) -> dict[str, str]:
    """The file's tensor for each parameter, where the gguf package knows its name."""
    architecture = next((each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == file.architecture), None)
    if architecture is None:
        raise NotRun(f"this release of the gguf package does not know {file.architecture}: pip install -U gguf")
    known, found = gguf.get_tensor_name_map(architecture, file.setting("block_count", 0)), {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        plain = name.replace("language_model.", "")
        spellings = (known.get_name(each, try_suffixes=(".weight", ".bias")) for each in (name, plain))
        stored = (each + end for each in spellings if each for end in ("", ".weight"))
        if own := next((each for each in stored if each in file.tensors), None):
            found[name] = own
        elif parameter is model.get_input_embeddings().weight and EMBEDDING in file.tensors:
            found[name] = EMBEDDING
    head = next((name for name, each in model.named_modules() if each is model.get_output_embeddings()), None)
    return found | ({f"{head}.weight": OUTPUT if OUTPUT in file.tensors else EMBEDDING} if head else {})


def _matched(file: GgufFile, model: Any) -> dict[str, Place]:
    parameters = {name: each.data for name, each in model.named_parameters(remove_duplicate=False)}
    named = names_in(file, model)
    rounded = {
        name: tuple(map(int, tensor.shape[::-1]))
        for name, tensor in file.tensors.items()
        if tensor.tensor_type.name != "F32" and int(matching.layer_of(name) or 0) < file.layers
    }
    whole = {name: stored for name, stored in named.items() if stored not in rounded}
    found = matching.match(
        {name: each for name, each in parameters.items() if name not in whole},
        {name: stored for name, stored in named.items() if name not in whole},
        rounded,
        functools.lru_cache(maxsize=2)(file.values),
    )
    used = {name for arrangement in found.values() for name, _ in arrangement.pieces}
    unmatched = {named[name] for name in named.keys() - whole.keys() - found.keys()} | (rounded.keys() - used)
    if unmatched:
        raise NotRun(
            f"no arrangement of the original's weights gives {some(sorted(unmatched), 2)} in {file.path.name}. The "
            "file is damaged or made from other weights, or its converter changes these in a way that inferdiff does "
            "not know"
        )
    return {**found, **_unquantized(file, parameters, whole)}


def _unquantized(file: GgufFile, parameters: Mapping[str, Any], named: Mapping[str, str]) -> dict[str, Place]:
    """A form that is right in one layer must be right in all."""
    alike, found = defaultdict(list), dict[str, Place]()
    for name, stored in named.items():
        if file.tensors[stored].n_elements == parameters[name].numel():
            alike[matching.role_of(name)].append(name)

    def is_right(name: str, form: Callable[[Floats], Floats]) -> bool:
        values = _Unquantized(named[name], form).read(file.values, parameters[name])
        return same_values(values, parameters[name].float().cpu().numpy(), "bfloat16", 1e-6)

    for names in alike.values():
        if form := next((form for form in _FORMS if any(is_right(name, form) for name in names)), None):
            found |= {name: _Unquantized(named[name], form) for name in names}
    return found
