"""A GPTQ or AWQ checkpoint as an artifact: its weights as transformers holds them, dequantized."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from inferdiff.core.errors import NotRun
from inferdiff.core.trace import Floats
from inferdiff.models import conversion
from inferdiff.models.artifact import Artifact, Grid, StoredWeights, Weights
from inferdiff.models.files import ModelFiles
from inferdiff.models.packed.layout import Packed, quantization_of
from inferdiff.models.stored_tensors import require_used

_FOLDED_NORMS = {
    "q_proj": "input",
    "k_proj": "input",
    "v_proj": "input",
    "gate_proj": "post_attention",
    "up_proj": "post_attention",
}


_FOLDED_INTO = {"o_proj": "v_proj", "down_proj": "up_proj"}


class PackedCheckpoint(ModelFiles):
    def __init__(self, files: ModelFiles) -> None:
        super().__init__(files.name, files.folder, files.parameters, files.on_hub)
        self.packed = Packed(files.name, files.folder, quantization_of(files.folder) or {})

    def fetch_weights(self, patterns: Sequence[str] = ("*.safetensors",)) -> None:
        super().fetch_weights(patterns)
        self.packed.files  # noqa: B018 (refuses a damaged file)

    def held_weights(self, original: Path, dtype: str) -> Weights:
        """All of them: AWQ also changes the norms."""
        model = skeleton(original)
        for name, _ in model.named_parameters(remove_duplicate=False):
            yield name, value_in(model, self.packed, name)
        stored = {name for name in self.packed.names() if name.endswith(".weight")}  # auto-gptq adds biases of zeros
        require_used(self.folder, model, stored - model.state_dict().keys())

    def dequantized(self) -> Path:
        def write(folder: Path) -> None:
            model, held = skeleton(self.folder), self.held_weights(self.folder, "float32")
            model.load_state_dict({name: torch.from_numpy(values) for name, values in held}, assign=True)
            model.config.tie_word_embeddings = False
            model.save_pretrained(folder)
            if (self.folder / "generation_config.json").is_file():
                shutil.copyfile(self.folder / "generation_config.json", folder / "generation_config.json")

        return conversion.derived(self, "dequantized", write)

    def compare_tensors(self, original: Artifact) -> Iterator[tuple[str, bool]]:
        return iter(())

    def stored_weights(self, model: Any) -> StoredWeights:
        packed = self.packed

        def values(name: str) -> torch.Tensor:
            return torch.from_numpy(value_in(model, packed, name))

        def grid(name: str) -> Grid | None:
            return Grid(packed.bits, group, packed.symmetric) if (group := packed.group(name)) else None

        return StoredWeights(_without_folded_scales(model, values) if packed.method == "awq" else values, grid)


def skeleton(folder: Path) -> Any:
    """The model of a folder's config, unquantized and without weights."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def value_in(model: Any, packed: Packed, name: str) -> Floats:
    """The packed checkpoint's value of one of the model's parameters."""
    names = packed.names()
    if name not in names and model.get_parameter(name) is model.get_input_embeddings().weight:
        name = next(each for each, parameter in model.named_parameters() if parameter is model.get_parameter(name))
    if name not in names:
        raise NotRun(f"inferdiff finds no tensor for {name} in the packed checkpoint")
    values = packed.values(name)
    if packed.group(name) and type(model.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D":
        values = values.T
    if values.shape != (shape := tuple(model.get_parameter(name).shape)):
        raise NotRun(f"{name} has the shape {values.shape}, where the model needs {shape}")
    return np.ascontiguousarray(values)


def _without_folded_scales(model: Any, values: Callable[[str], torch.Tensor]) -> Callable[[str], torch.Tensor]:
    """AWQ multiplies a matrix's columns by scales, and divides the norm or the rows that feed them by the same."""
    if model.config.model_type not in ("llama", "mistral", "qwen2", "qwen3"):
        raise NotRun(f"inferdiff does not know where AWQ folds its scales in a {model.config.model_type} model")

    def original(name: str) -> torch.Tensor:
        weight: torch.Tensor = model.get_parameter(name).data.cpu()
        return weight

    def fitted(owner: str) -> torch.Tensor:
        true = original(f"{owner}.weight")
        return (values(f"{owner}.weight") * true).sum(0) / true.square().sum(0).clamp(min=1e-30)

    def undone(name: str) -> torch.Tensor:
        owner, _, part = name.rpartition(".")
        block, _, kind = owner.rpartition(".")
        if kind.endswith("_layernorm"):  # it is checked through the matrices that it feeds
            return original(name)
        result = values(name)
        if part == "weight" and kind in _FOLDED_NORMS:
            norm = f"{block.rpartition('.')[0]}.{_FOLDED_NORMS[kind]}_layernorm.weight"
            result = result * (values(norm) / original(norm)).nan_to_num(1, 1, 1)
        if part == "weight" and kind in _FOLDED_INTO:
            result = result / fitted(owner).clamp(min=1e-6)
        if fed := next((later for later, feeder in _FOLDED_INTO.items() if feeder == kind), None):
            scales = fitted(f"{block}.{fed}")
            if len(scales) != len(result):  # several heads read one head of values
                scales = scales.view(model.config.num_key_value_heads, len(scales) // len(result), -1).mean(1).flatten()
            result = (result.T * scales).T if part == "weight" else result * scales
        return result

    return undone
