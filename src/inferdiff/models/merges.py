"""The checkpoint that merging an adapter into an original should give. It is the reference for a user's merge."""

from __future__ import annotations

import copy
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from inferdiff.core.errors import NotRun
from inferdiff.judge.floor import EPSILON
from inferdiff.models import conversion, weights
from inferdiff.models.checkpoint_source import checkpoint_source
from inferdiff.models.files import ModelFiles
from inferdiff.models.lora import Lora
from inferdiff.models.safetensor_files import write_shards
from inferdiff.models.weight_source import WeightSource

_COPIED = ("generation_config.json", "*.py", "*token*", "vocab.*", "merges.txt", "*.model", "*.spm", "*.jinja")
"""The original's generation settings, its code and its tokenizer."""


def merged(original: ModelFiles, adapter: Path, candidate: ModelFiles | None) -> ModelFiles:
    """The original with the adapter merged in. ``candidate`` is the user's merge, if that is unquantized."""
    lora = Lora(adapter)
    dtypes = [weights.stored_dtype(files.folder) for files in (original, candidate) if files]
    step = 2 * max(EPSILON[dtype] for dtype in dtypes)

    def tensors(before: WeightSource) -> Iterator[tuple[str, torch.Tensor]]:
        after = lora.merged(before)
        stored = candidate and checkpoint_source(candidate.folder)
        for name in after.names:
            exact = after.read(name)
            if stored and name in after.changed and name in stored.names:
                yield name, _rounded_as(stored.read(name).float(), exact.float(), before.read(name), step)
            else:
                yield name, exact

    def write(folder: Path) -> None:
        before = checkpoint_source(original.folder)
        _write_checkpoint(folder, before.model, tensors(before), dtypes[0] if len(set(dtypes)) == 1 else "float32")
        for pattern in _COPIED:
            for file in filter(Path.is_file, original.folder.glob(pattern)):
                shutil.copyfile(file, folder / file.name)

    folders = [original.folder, adapter]
    if candidate:
        folders.append(candidate.folder)
    sources = [file for folder in folders for file in conversion.contents(folder)]
    folder = conversion.cached(original.name, "merged", "torch", sources, write)
    return ModelFiles(str(folder), folder, original.parameters)


def _rounded_as(actual: torch.Tensor, exact: torch.Tensor, before: torch.Tensor, step: float) -> torch.Tensor:
    """A merged tensor as the candidate stores it, if that is right up to rounding, and otherwise the exact one.

    Tools round the adapter's change, the sum or both.
    """
    allowed = step * (exact.abs() + (exact - before).abs().max()) + 2.0**-24
    is_right = actual.shape == exact.shape and ((actual - exact).abs() <= allowed).all()
    return actual if is_right else exact


def _write_checkpoint(folder: Path, model: Any, tensors: Iterable[tuple[str, torch.Tensor]], dtype: str) -> None:
    """Write the tensors as a checkpoint of ``model``, which needs no weights of its own."""
    kind = getattr(torch, dtype)
    needed = kind.itemsize * sum(parameter.numel() for _, parameter in model.named_parameters(remove_duplicate=False))
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise NotRun(
            f"the merged weights need {needed / 1e9:,.1f} GB in {folder.parent}, which has {free / 1e9:,.1f} GB "
            "free. Set INFERDIFF_CACHE to a folder on a larger disk"
        )
    config = copy.deepcopy(model.config)
    for part in (config, config.get_text_config()):
        part.tie_word_embeddings = False
    config.save_pretrained(folder)

    def stored(tensor: torch.Tensor) -> torch.Tensor:
        """A matrix in the checkpoint's dtype. Vectors are wide, since transformers keeps some in float32."""
        if not tensor.is_floating_point():
            return tensor
        return tensor.to(kind if tensor.ndim > 1 else torch.float32)

    write_shards(folder, ((name, stored(tensor)) for name, tensor in tensors))
