"""A LoRA adapter as peft stores it, and the weights that it stands for. peft itself is not asked."""

from __future__ import annotations

import contextlib
import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from inferdiff.core.errors import NotRun, UsageError, first_line
from inferdiff.core.trace import Floats
from inferdiff.models.json_files import read_config
from inferdiff.models.weights import load_whole

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_NAME = re.compile(rf"{re.escape(_PREFIX)}(.+)\.lora_[AB]\.weight")
_REPLACED = re.compile(rf"{re.escape(_PREFIX)}(?!.*(lora_|trainable_tokens)).+\.(weight|bias)")
_RANK = 8
"""The rank of a random adapter."""
_SHARE = 0.2
"""How large a random adapter's change is, beside the weight that it changes."""


class Lora:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if missing := [name for name in (CONFIG, WEIGHTS) if not (folder / name).is_file()]:
            raise UsageError(f"{folder} is no folder of a LoRA adapter: it has no {missing[0]}.")
        self.config = read_config(folder / CONFIG)
        try:
            self._tensors = load_file(folder / WEIGHTS)
        except SafetensorError as error:
            raise UsageError(f"Cannot read {folder / WEIGHTS} ({first_line(error)}).") from error
        self._replaced = {name: tensor for name, tensor in self._tensors.items() if _REPLACED.fullmatch(name)}
        """What training changed directly: ``modules_to_save``, biases, and embeddings that peft saves beside."""
        self._tensors = {name: tensor for name, tensor in self._tensors.items() if name not in self._replaced}
        others = [name for name in self._tensors if not _NAME.fullmatch(name)]
        if others or not self._tensors or self.config.get("alora_invocation_tokens"):
            what = f"holds {others[0]}" if others else "is empty, or applies only after certain tokens"
            raise UsageError(f"Only plain LoRA on linear layers can be merged, and the adapter {folder} {what}.")
        self.rank = max(min(tensor.shape) for tensor in self._tensors.values())

    def merged(self, original: Path, held: Mapping[str, Floats]) -> Iterator[tuple[str, Floats]]:
        """The weights that differ from the original's once the adapter is merged in.

        ``held`` replaces the original's weights, where the engine has them rounded or quantized.
        """
        weights = load_whole(original).state_dict()
        merged = dict(held)
        for stored, tensor in self._replaced.items():
            name = stored.removeprefix(_PREFIX).replace(".base_layer.", ".")
            if name not in weights or tensor.shape != weights[name].shape:
                raise UsageError(f"The adapter {self.folder} is not for this model: its {name} does not fit.")
            merged[name] = tensor.float().numpy()
        for module in {_NAME.sub(r"\1", name) for name in self._tensors}:
            name = f"{module}.weight"
            change = self._change(module)
            if change is None or name not in weights or change.shape != weights[name].shape:
                raise UsageError(f"The adapter {self.folder} is not for this model: its {module} does not fit.")
            merged[name] = (torch.as_tensor(merged.get(name, weights[name])).float() + change).numpy()
        yield from merged.items()

    @contextlib.contextmanager
    def scaled(self, strength: float) -> Iterator[Lora]:
        """A temporary copy whose alphas are multiplied by ``strength``."""
        alphas = {pattern: alpha * strength for pattern, alpha in (self.config.get("alpha_pattern") or {}).items()}
        scaled = {**self.config, "lora_alpha": self.config.get("lora_alpha", 8) * strength, "alpha_pattern": alphas}
        with tempfile.TemporaryDirectory(prefix="inferdiff-") as folder:
            Path(folder, CONFIG).write_text(json.dumps(scaled))
            Path(folder, WEIGHTS).symlink_to((self.folder / WEIGHTS).absolute())
            yield Lora(Path(folder))

    def _change(self, module: str) -> torch.Tensor | None:
        """What the adapter adds to a module's weight. ``None`` if it lacks one of the two factors."""
        down = self._tensors.get(f"{_PREFIX}{module}.lora_A.weight")
        up = self._tensors.get(f"{_PREFIX}{module}.lora_B.weight")
        if down is None or up is None:
            return None
        change: torch.Tensor = up.float() @ down.float() * self._scale(module, len(down))
        return change.T if self.config.get("fan_in_fan_out") else change

    def _scale(self, module: str, rank: int) -> float:
        alpha = self.config.get("lora_alpha", 8)
        patterns: Mapping[str, Any] = self.config.get("alpha_pattern") or {}
        for pattern, its_alpha in patterns.items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                alpha = its_alpha
                break
        return float(alpha / (rank**0.5 if self.config.get("use_rslora") else rank))


def write_random(original: Path, folder: Path) -> None:
    """Write a random adapter for each linear layer of the blocks, but one of Mamba's that its kernel reads directly."""
    generator = torch.Generator().manual_seed(0)
    tensors: dict[str, torch.Tensor] = {}
    linear = {
        name: module
        for name, module in load_whole(original).named_modules()
        if type(module) is torch.nn.Linear and re.search(r"\.\d+\.(?!mixer\.out_proj)", name)
    }
    if not linear:
        raise NotRun("the model has no linear layers for a random LoRA adapter: name one with --lora")
    for name, layer in linear.items():
        spread = (_SHARE * float(layer.weight.data.float().std()) / 2 / _RANK**0.5) ** 0.5
        for side, shape in (("A", (_RANK, layer.in_features)), ("B", (layer.out_features, _RANK))):
            tensors[f"{_PREFIX}{name}.lora_{side}.weight"] = spread * torch.randn(shape, generator=generator)
    save_file(tensors, folder / WEIGHTS)
    config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": 2 * _RANK, "bias": "none", "target_modules": [*linear]}
    (folder / CONFIG).write_text(json.dumps(config))
