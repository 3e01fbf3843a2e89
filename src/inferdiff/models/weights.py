"""A checkpoint's weights as another format holds them. The reference takes these, so that storage is no error."""

from __future__ import annotations

import itertools
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from inferdiff.core.errors import NotRun, UsageError, first_line
from inferdiff.core.trace import Floats
from inferdiff.models.artifact import Weights
from inferdiff.models.classes import auto_class, config_in, unquantized_config_in
from inferdiff.models.remote_code import is_trusted
from inferdiff.models.safetensor_files import write_shards
from inferdiff.models.stored_tensors import REPORTING, require_whole


def parameters_of(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """A checkpoint's parameters with their names. Tied ones come once."""
    for name, parameter in load_whole(folder).named_parameters():
        yield name, parameter.data


def rounded(tensor: torch.Tensor, dtype: str) -> Floats:
    return tensor.to(getattr(torch, dtype)).float().numpy()


def stored_dtype(folder: Path) -> str:
    """The dtype of most of a checkpoint's tensors."""
    counts: Counter[str] = Counter()
    for path in folder.glob("model*.safetensors"):
        try:
            with safe_open(path, framework="pt") as tensors:
                counts.update(tensors.get_slice(key).get_dtype() for key in tensors.keys())  # noqa: SIM118 (not a dict)
        except SafetensorError as error:
            raise UsageError(f"Cannot load the model: {path} ({first_line(error)}).") from error
    commonest = max(counts, key=counts.__getitem__, default="")
    return {"F16": "float16", "BF16": "bfloat16"}.get(commonest, "float32")


def held_weights(
    folder: Path, floats: str, stored: str | None = None, computed: str | None = None
) -> Iterator[tuple[str, Floats]]:
    """The parameters as CTranslate2 computes with them, or as a checkpoint in another dtype holds them.

    Matrices may be ``stored`` as integers, and may be made into other integers to be ``computed`` with. All else is
    stored as ``floats``.
    """
    if not stored and not computed and floats in ("float32", stored_dtype(folder)):
        return
    model = load_whole(folder)
    embedding_shape = model.get_input_embeddings().weight.shape
    for owner, module in model.named_modules(remove_duplicate=False):
        transposed = type(module).__name__ == "Conv1D"
        embeds = isinstance(module, torch.nn.Embedding) and module.weight.shape == embedding_shape
        is_matrix = transposed or embeds or isinstance(module, torch.nn.Linear)
        for name, parameter in module.named_parameters(owner, recurse=False):
            if not (is_matrix and parameter.ndim == 2):
                yield name, rounded(parameter.data, floats)
                continue
            values = parameter.data.T if transposed else parameter.data
            values = (values if stored else values.to(getattr(torch, floats))).float()
            for kind in dict.fromkeys(filter(None, (stored, computed))):
                values = _as_integers(values, kind, model, owner)
            yield name, (values.T if transposed else values).contiguous().numpy()


def _as_integers(values: torch.Tensor, kind: str, model: Any, owner: str) -> torch.Tensor:
    """A matrix rounded to int8 with a scale for each row, or to int16 with one scale."""
    if kind == "int8":
        largest = values.abs().amax(dim=1, keepdim=True)
        steps = 127
    else:
        largest = _largest_of_fused(model, owner)
        steps = 1024
    # A division of tensors: `127 / largest` would multiply by a reciprocal, and round some ties otherwise.
    scale = torch.full_like(largest, steps) / largest.where(largest > 0, 1)
    return (values * scale).round() / scale


def _largest_of_fused(model: Any, owner: str) -> torch.Tensor:
    """The largest weight of a matrix and those fused with it. CTranslate2 fuses the projections that read one input."""
    parent, _, name = owner.rpartition(".")
    siblings = dict(model.get_submodule(parent).named_children())
    groups = [["q_proj", "k_proj", "v_proj"], ["q", "k", "v"]]
    if parent.endswith(("encoder_attn", "EncDecAttention")):  # the queries of cross-attention read another input
        groups = [group[1:] for group in groups]
    fused = next((group for group in groups if name in group), [name])
    largest = [siblings[member].weight.data.abs().amax().float() for member in fused if member in siblings]
    return torch.stack(largest).amax()


def skeleton(folder: Path) -> Any:
    """The model of a folder's config, unquantized and without weights."""
    config = unquantized_config_in(folder)
    with torch.device("meta"):
        return auto_class(config).from_config(config, dtype=torch.float32, trust_remote_code=is_trusted())


def write_checkpoint(folder: Path, model: Any, held: Weights, dtype: str, beside: Path | None = None) -> None:
    """Write the ``held`` weights as a checkpoint of ``model``, which needs no weights of its own.

    It gets the generation settings and the code of the checkpoint ``beside``.
    """
    kind = getattr(torch, dtype)
    count = sum(parameter.numel() for _, parameter in model.named_parameters(remove_duplicate=False))
    needed = count * kind.itemsize
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise NotRun(
            f"the dequantized weights need {needed / 1e9:,.1f} GB in {folder.parent}, which has {free / 1e9:,.1f} GB "
            "free. Set INFERDIFF_CACHE to a folder on a larger disk"
        )
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False
    model.config.save_pretrained(folder)
    if beside:
        for file in (*beside.glob("generation_config.json"), *beside.glob("*.py")):
            shutil.copyfile(file, folder / file.name)

    def stored(name: str, values: Floats) -> tuple[str, torch.Tensor]:
        """A matrix in the checkpoint's dtype. Vectors stay as they are, since transformers keeps some in float32."""
        tensor = torch.from_numpy(values)
        is_a_matrix = values.ndim > 1 and values.dtype.kind == "f"
        return name, tensor.to(kind) if is_a_matrix else tensor

    write_shards(folder, itertools.starmap(stored, held))


def load_whole(folder: Path) -> Any:
    """A checkpoint's model on the CPU, in its stored dtype. Raises ``UsageError`` if any tensor does not fit."""
    try:
        config = config_in(folder)
        auto = auto_class(config)
        model, loaded = auto.from_pretrained(
            folder, dtype=stored_dtype(folder), trust_remote_code=is_trusted(), **REPORTING
        )
    except Exception as error:
        raise UsageError(f"Cannot load the model: {folder} ({first_line(error)}).") from error
    require_whole(folder, model, loaded)
    return model
