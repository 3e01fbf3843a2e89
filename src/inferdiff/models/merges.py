"""The checkpoint that merging an adapter into an original should give. It is the reference for a user's merge."""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from inferdiff.core.trace import Floats
from inferdiff.judge.floor import EPSILON
from inferdiff.models import conversion, weights
from inferdiff.models.files import ModelFiles
from inferdiff.models.lora import Lora

_OF_THE_TOKENIZER = ("*token*", "vocab.*", "merges.txt", "*.model", "*.spm", "*.jinja")


def merged(original: ModelFiles, adapter: Path, candidate: ModelFiles | None) -> ModelFiles:
    """The original with the adapter merged in. ``candidate`` is the user's merge, if that is unquantized."""
    lora = Lora(adapter)
    dtype = weights.stored_dtype(original.folder)

    def write(folder: Path) -> None:
        model = weights.load_whole(original.folder)
        before = model.state_dict()
        changed = dict(lora.merged(original.folder, {}))
        if candidate:
            changed = dict(_rounded_as(candidate, changed, before, dtype))
        kept = ((name, _array(tensor)) for name, tensor in before.items() if name not in changed)
        stored = "float32" if candidate and weights.stored_dtype(candidate.folder) != dtype else dtype
        weights.write_checkpoint(folder, model, itertools.chain(changed.items(), kept), stored, beside=original.folder)
        for pattern in _OF_THE_TOKENIZER:
            for file in filter(Path.is_file, original.folder.glob(pattern)):
                shutil.copyfile(file, folder / file.name)

    folders = [original.folder, adapter]
    if candidate:
        folders.append(candidate.folder)
    sources = [file for folder in folders for file in conversion.contents(folder)]
    folder = conversion.cached(original.name, "merged", "torch", sources, write)
    return ModelFiles(str(folder), folder, original.parameters)


def _array(tensor: torch.Tensor) -> Floats:
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


def _rounded_as(
    candidate: ModelFiles, sums: dict[str, Floats], before: dict[str, torch.Tensor], dtype: str
) -> Iterator[tuple[str, Floats]]:
    """Each merged tensor as the candidate stores it, if that is right up to rounding, and otherwise the exact one.

    Tools round the adapter's change, the sum or both.
    """
    step = 2 * max(EPSILON[dtype], EPSILON[weights.stored_dtype(candidate.folder)])
    stored: dict[str, torch.Tensor] = weights.load_whole(candidate.folder).state_dict()
    for name, exact in sums.items():
        if name in stored and stored[name].shape == exact.shape:
            actual = _array(stored[name])
            allowed = step * (np.abs(exact) + np.abs(exact - _array(before[name])).max()) + 2.0**-24
            yield name, actual if (np.abs(actual - exact) <= allowed).all() else exact
        else:
            yield name, exact
