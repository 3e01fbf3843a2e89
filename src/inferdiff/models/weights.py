"""A checkpoint's weights as another format holds them. The reference takes these, so that storage is no error."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open

from inferdiff.errors import UsageError, first_line
from inferdiff.trace import Floats


def parameters_of(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """Tied parameters come once."""
    for name, parameter in _load(folder).named_parameters():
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
    return {"F16": "float16", "BF16": "bfloat16"}.get(max(counts, key=counts.__getitem__, default=""), "float32")


def held_weights(folder: Path, floats: str, *integers: str) -> Iterator[tuple[str, Floats]]:
    """All parameters rounded to ``floats``, and the matrices through each of CTranslate2's ``integers`` in turn.

    A matrix that is stored as integers was quantized from the original, so there ``integers`` starts with ``stored``.
    """
    if not integers and floats in ("float32", stored_dtype(folder)):
        return
    model = _load(folder)
    words = model.get_input_embeddings().weight.shape
    for owner, module in model.named_modules(remove_duplicate=False):
        transposed = type(module).__name__ == "Conv1D"
        embeds = isinstance(module, torch.nn.Embedding) and module.weight.shape == words
        is_matrix = transposed or embeds or isinstance(module, torch.nn.Linear)
        for name, parameter in module.named_parameters(owner, recurse=False):
            if not (is_matrix and parameter.ndim == 2 and integers):
                yield name, rounded(parameter.data, floats)
                continue
            values = parameter.data.T if transposed else parameter.data
            values = (values if integers[0] == "stored" else values.to(getattr(torch, floats))).float()
            for kind in integers[integers[0] == "stored" :]:
                values = _through(values, kind)
            yield name, (values.T if transposed else values).contiguous().numpy()


def _through(matrix: torch.Tensor, kind: str) -> torch.Tensor:
    largest = matrix.abs().amax(dim=1, keepdim=True) if kind == "int8" else matrix.abs().amax()
    # A division of tensors: `127 / largest` would multiply by a reciprocal, and round some ties the other way.
    scale = torch.full_like(largest, 127 if kind == "int8" else 1024) / largest.where(largest > 0, 1)
    return (matrix * scale).round() / scale


def _load(folder: Path) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        model, loaded = auto.from_pretrained(folder, dtype=stored_dtype(folder), output_loading_info=True)
    except Exception as error:
        raise UsageError(f"Cannot load the model: {folder} ({first_line(error)}).") from error
    if missing := sorted(loaded["missing_keys"]):
        raise UsageError(f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}.")
    return model
