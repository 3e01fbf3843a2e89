"""The tensors of a converted file that are not its original's, beyond what storing them explains."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import transformers

from inferdiff.core.trace import Floats
from inferdiff.judge.floor import EPSILON
from inferdiff.models import conversion, weights
from inferdiff.models.ctranslate2 import Ct2Folder
from inferdiff.models.files import ModelFiles
from inferdiff.models.gguf import restore
from inferdiff.models.gguf.file import FLOAT_TYPES, GgufFile

PARAMETERS_A_SECOND = 20_000_000
"""A low guess at the speed of a comparison, to tell whether one fits a budget."""


def compare_tensors(original: ModelFiles, candidate: object) -> dict[str, bool]:
    """Whether each tensor is the original's. Those that the reference reads from the file explain no finding."""
    if isinstance(candidate, GgufFile):
        return dict(_in_gguf(original, candidate))
    if isinstance(candidate, Ct2Folder):
        return dict(_in_ctranslate2(original, candidate))
    if isinstance(candidate, ModelFiles) and not candidate.packed:
        return dict(_in_checkpoint(original, candidate))
    return {}


def _in_gguf(original: ModelFiles, file: GgufFile) -> Iterator[tuple[str, bool]]:
    config = transformers.AutoConfig.from_pretrained(original.folder, trust_remote_code=False)
    parameters = dict(weights.parameters_of(original.folder))
    types = {name: tensor.tensor_type.name for name, tensor in file.tensors.items()}
    compared = FLOAT_TYPES.keys() if set(types.values()) <= FLOAT_TYPES.keys() else {"F32"}
    for name, place, shape in restore.placed(config, file, "it cannot compare the tensors"):
        if name in parameters and types[place.name] in compared:
            stored = restore.values_of(file, place, shape)
            yield place.name, _same(stored, parameters[name].float().numpy(), FLOAT_TYPES[types[place.name]])


def _in_ctranslate2(original: ModelFiles, folder: Ct2Folder) -> Iterator[tuple[str, bool]]:
    """Against a fresh conversion, which knows how each architecture's matrices are named and fused."""
    fresh = Ct2Folder(conversion.to_ctranslate2(original))
    for name, variable in folder.variables.items() if fresh.path != folder.path else ():
        if name in fresh.variables:
            stored, step = folder.values(name), 0.0
            if (scale := f"{name}_scale") in folder.variables:
                steps = 1 / folder.values(scale).reshape(-1, *[1] * (stored.ndim - 1))
                stored, step = stored * steps, float(np.abs(steps).max())
            dtype = variable.dtype if variable.dtype in FLOAT_TYPES.values() else folder.storage()[0]
            yield name, _same(stored, fresh.values(name), dtype, step)


def _in_checkpoint(original: ModelFiles, other: ModelFiles) -> Iterator[tuple[str, bool]]:
    parameters, dtype = dict(weights.parameters_of(original.folder)), weights.stored_dtype(other.folder)
    for name, tensor in weights.parameters_of(other.folder):
        if name in parameters:
            yield name, _same(tensor.float().numpy(), parameters[name].float().numpy(), dtype)


def _same(stored: Floats, true: Floats, dtype: str, step: float = 0.0) -> bool:
    least = step + (2.0**-24 if dtype == "float16" else 0.0)  # its smallest number
    return stored.shape == true.shape and bool(np.allclose(stored, true, rtol=EPSILON[dtype], atol=least))
