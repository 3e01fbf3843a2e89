"""A LoRA adapter as peft stores it, and the weights that it stands for. peft itself is not asked."""

from __future__ import annotations

import contextlib
import json
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from inferdiff.core.errors import NotRun, UsageError, first_line
from inferdiff.models.checkpoint_source import checkpoint_source
from inferdiff.models.json_files import read_config
from inferdiff.models.overlay import Overlay
from inferdiff.models.weight_source import WeightSource, rows_of

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_NAME = re.compile(rf"{re.escape(_PREFIX)}(.+)\.lora_[AB]\.weight")
_REPLACED = re.compile(rf"{re.escape(_PREFIX)}(?!.*(lora_|trainable_tokens)).+\.(weight|bias)")
_RANK = 8
"""The rank of a random adapter."""
_SHARE = 0.2
"""How large a random adapter's change is, beside the weight that it changes."""


class _Change(NamedTuple):
    """The product of two factors, times a scale."""

    left: torch.Tensor
    right: torch.Tensor
    scale: float

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.left), self.right.shape[1]


class _Merged(Overlay):
    def __init__(self, base: WeightSource, replaced: dict[str, torch.Tensor], changes: dict[str, _Change]) -> None:
        super().__init__(base)
        self._replaced = replaced
        self._changes = changes
        self._own = dict.fromkeys([*replaced, *changes]).keys()

    @property
    def own(self) -> Collection[str]:
        return self._own

    def read_own(self, name: str, rows: slice) -> torch.Tensor:
        values = rows_of(self._replaced[name], rows).clone() if name in self._replaced else self.base.read(name, rows)
        if name not in self._changes:
            return values
        left, right, scale = self._changes[name]
        return values.float() + left[rows].float() @ right.float() * scale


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

    def merged(self, base: WeightSource) -> WeightSource:
        """The weights once the adapter is merged in. Raises ``UsageError`` if it is for another model."""
        shapes = {name: tensor.shape for name, tensor in base.model.state_dict().items()}
        replaced = {}
        for stored, tensor in self._replaced.items():
            name = stored.removeprefix(_PREFIX).replace(".base_layer.", ".")
            if tensor.shape != shapes.get(name):
                raise UsageError(f"The adapter {self.folder} is not for this model: its {name} does not fit.")
            replaced[name] = tensor
        changes = {}
        for module in sorted({_NAME.sub(r"\1", name) for name in self._tensors}):
            change = self._change(module)
            if change is None or change.shape != shapes.get(f"{module}.weight"):
                raise UsageError(f"The adapter {self.folder} is not for this model: its {module} does not fit.")
            changes[f"{module}.weight"] = change
        return _Merged(base, replaced, changes)

    @contextlib.contextmanager
    def scaled(self, strength: float) -> Iterator[Lora]:
        """A temporary copy whose alphas are multiplied by ``strength``."""
        alphas = {pattern: alpha * strength for pattern, alpha in (self.config.get("alpha_pattern") or {}).items()}
        scaled = {**self.config, "lora_alpha": self.config.get("lora_alpha", 8) * strength, "alpha_pattern": alphas}
        with tempfile.TemporaryDirectory(prefix="inferdiff-") as folder:
            Path(folder, CONFIG).write_text(json.dumps(scaled))
            Path(folder, WEIGHTS).symlink_to((self.folder / WEIGHTS).absolute())
            yield Lora(Path(folder))

    def _change(self, module: str) -> _Change | None:
        """What the adapter adds to a module's weight. ``None`` unless it has two factors that fit together."""
        down = self._tensors.get(f"{_PREFIX}{module}.lora_A.weight")
        up = self._tensors.get(f"{_PREFIX}{module}.lora_B.weight")
        if down is None or up is None or down.ndim != 2 or up.shape[1:] != down.shape[:1]:
            return None
        scale = self._scale(module, len(down))
        return _Change(down.T, up.T, scale) if self.config.get("fan_in_fan_out") else _Change(up, down, scale)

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
    source = checkpoint_source(original)
    linear = {
        name: module
        for name, module in source.model.named_modules()
        if type(module) is torch.nn.Linear and re.search(r"\.\d+\.(?!mixer\.out_proj)", name)
    }
    if not linear:
        raise NotRun("the model has no linear layers for a random LoRA adapter: name one with --lora")
    for name, layer in linear.items():
        spread = (_SHARE * float(source.read(f"{name}.weight").float().std()) / 2 / _RANK**0.5) ** 0.5
        for side, shape in (("A", (_RANK, layer.in_features)), ("B", (layer.out_features, _RANK))):
            tensors[f"{_PREFIX}{name}.lora_{side}.weight"] = spread * torch.randn(shape, generator=generator)
    save_file(tensors, folder / WEIGHTS)
    config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": 2 * _RANK, "bias": "none", "target_modules": [*linear]}
    (folder / CONFIG).write_text(json.dumps(config))
