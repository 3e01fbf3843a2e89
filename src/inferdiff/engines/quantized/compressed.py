"""Write a checkpoint with compressed-tensors, one matrix at a time and rounded to nearest."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from compressed_tensors import quantization
from compressed_tensors.compressors import compress_module
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from inferdiff.core.errors import NotRun
from inferdiff.models import weights
from inferdiff.models.files import ModelFiles
from inferdiff.models.parameters import Parameters
from inferdiff.models.quantized.reader import Unquantized
from inferdiff.models.safetensor_files import write_shards

_PRESETS = {"fp8": "FP8_DYNAMIC", "fp8-block": "FP8_BLOCK", "nvfp4": "NVFP4A16", "mxfp4": "MXFP4A16"}
"""The presets that need no calibration, for the schemes whose preset has another name."""


def write(files: ModelFiles, scheme: str, folder: Path) -> None:
    source = Unquantized(files.name, files.folder, {})
    model = weights.skeleton(files.folder)
    linear = {name: module for name, module in model.named_modules() if type(module) is torch.nn.Linear}
    head = model.get_output_embeddings()
    kept = [name for name, module in linear.items() if module is head or ".gate." in f"{name}."]
    matrices: dict[str, int] = {}  # the width of each that is to be quantized, by its key in the files
    for name, keys in Parameters(model, source).sources.items():
        is_linear = name.removesuffix(".weight") in linear.keys() - kept
        joins_experts = len(keys) > 1 and ".experts." in name
        if is_linear or joins_experts:
            matrices |= {key: model.get_parameter(name).shape[-1] for key in keys if key.endswith(".weight")}
    if not matrices:
        raise NotRun("the model has no linear layers in safetensors, which compressed-tensors needs")
    preset = _preset(scheme, set(matrices.values()))

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        for key in source.names():
            if key not in matrices:
                yield key, source.tensor(key)
                continue
            for part, tensor in _compressed(source.tensor(key), preset).items():
                yield key.removesuffix("weight") + part, tensor

    write_shards(folder, tensors())
    settings = quantization.QuantizationConfig(
        config_groups={"group_0": preset}, ignore=kept, format=preset.format, quantization_status="compressed"
    )
    config = json.loads((files.folder / "config.json").read_bytes())
    config["quantization_config"] = settings.model_dump(mode="json")
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    for file in (*files.folder.glob("generation_config.json"), *files.folder.glob("*.py")):
        shutil.copyfile(file, folder / file.name)


def _preset(scheme: str, widths: set[int]) -> Any:
    """The library's preset for a scheme. Its groups and blocks shrink until they divide every row."""
    preset = quantization.preset_name_to_scheme(_PRESETS.get(scheme, scheme.upper()), ["Linear"])
    usual = preset.weights.group_size or (preset.weights.block_structure or [0])[-1]
    sizes = (128, 64, 32) if usual == 128 else (usual or 1,)
    size = next((size for size in sizes if not any(width % size for width in widths)), None)
    if size is None:
        raise NotRun(f"{scheme} needs rows of a multiple of {sizes[-1]} weights")
    for values in filter(None, (preset.weights, preset.input_activations)):
        values.group_size = values.group_size and size
        values.block_structure = values.block_structure and [size, size]
    return preset


def _compressed(weight: torch.Tensor, preset: Any) -> dict[str, torch.Tensor]:
    """The tensors that the library stores for one matrix, by name."""
    settings = preset.weights
    layer = torch.nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight.float(), requires_grad=False)
    quantization.initialize_module_for_quantization(layer, preset)
    rows, columns = settings.block_structure or (1, settings.group_size or weight.shape[1])
    blocks = torch.nn.functional.pad(layer.weight, (0, 0, 0, -len(weight) % rows)).unflatten(0, (-1, rows))
    blocks = blocks.unflatten(2, (-1, columns))
    least = blocks.amin((1, 3))
    most = blocks.amax((1, 3))
    global_scale = None
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.data = global_scale = generate_gparam(least.min(), most.max())
    layer.weight_scale.data, layer.weight_zero_point.data = calculate_qparams(least, most, settings, global_scale)
    compress_module(layer)
    return dict(layer.state_dict())
