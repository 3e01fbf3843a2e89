"""Run a model that does not fit on its device: its layers stay on disk, and each is brought in while it runs.

The arithmetic is the device's own, so the noise floor is that of a model that fits.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from accelerate import hooks
from accelerate.utils import OffloadedWeightsLoader, PrefixedDataset
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from inferdiff.core.errors import NotRun, first_line
from inferdiff.core.failures import within_memory
from inferdiff.core.scratch import Scratch
from inferdiff.core.trace import Floats
from inferdiff.engines.transformers.loading import load, replace_weight, skeleton, stays_wide

_LOG = logging.getLogger("accelerate.big_modeling")
"""It warns that offloaded parameters are offloaded."""


class _LoadLayer(hooks.AlignDevicesHook):
    """Brings in a whole layer, since a module may read the weights of its children without calling them."""

    def pre_forward(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():  # the truth would skip the rounding to the model's dtype
            super().pre_forward(module)
        return args, kwargs

    def post_forward(self, module: Any, output: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return super().post_forward(module, output)

    def __deepcopy__(self, memo: object) -> _LoadLayer:
        return self  # a twin reads the same weights


@within_memory("the device")
def load_offloaded(
    folder: Path,
    device: str,
    dtype: str,
    scratch: Path,
    weights: Iterable[tuple[str, Floats]] = (),
    **implementations: str,
) -> Any:
    """The model, with its layers left on disk.

    They are read from the checkpoint. Those that loading converts, or that ``weights`` replace, go into ``scratch``.
    """
    places = dict(_places(skeleton(folder), device))
    layers = [name for name, place in places.items() if place == "disk"]
    if not layers:
        raise NotRun("the model is too large for the device, and has no layers that could be offloaded")
    try:
        scratch.mkdir(parents=True, exist_ok=True)
        with Scratch(scratch) as written, mock.patch.object(_LOG, "disabled", True):
            placing = {"device_map": places, "offload_folder": str(written)}
            model = load(folder, device, dtype, placing, **implementations)
            index = _index(model)
            hooks.remove_hook_from_module(model, recurse=True)
            for name, parameter in model.named_parameters():
                if parameter.is_floating_point() and stays_wide(model, name, dtype):  # transformers forgets these
                    parameter.data = parameter.data.float()
            # A mapped file outlives its name, so even a run that is killed later leaves nothing behind.
            files = {name: Path(entry["safetensors_file"]) for name, entry in index.items()}
            mapped = {name: _mapped(file) for name, file in files.items() if file.is_relative_to(written)}
            for number, (name, values) in enumerate(weights):
                parameter = replace_weight(model, name, values)
                if parameter.is_meta:
                    file = written / f"replaced-{number}.safetensors"
                    save_file({name: torch.from_numpy(values).to(parameter.dtype).contiguous()}, file)
                    mapped[name] = _mapped(file)
    except (OSError, SafetensorError) as error:
        raise NotRun(f"cannot offload the model to {scratch}: {first_line(error)}") from error
    stored = OffloadedWeightsLoader(mapped, index=index)
    for name in layers:
        hook = _LoadLayer(device, offload=True, weights_map=PrefixedDataset(stored, f"{name}."), place_submodules=True)
        hooks.add_hook_to_module(model.get_submodule(name), hook)
    if model.device.type == "meta":  # transformers takes the device of the first parameter
        anchor = torch.empty(0, dtype=getattr(torch, dtype), device=device)
        model.register_parameter("anchor", torch.nn.Parameter(anchor, requires_grad=False))
    return model


def _places(module: Any, device: str, prefix: str = "") -> Iterator[tuple[str, str]]:
    """A device map. The members of the outermost lists of modules are the layers, and go to disk. The rest does not."""
    for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        yield prefix + name, device
    for name, child in module.named_children():
        if isinstance(module, torch.nn.ModuleList) and _is_layer(child):
            yield prefix + name, "disk"
        elif any(isinstance(inner, torch.nn.ModuleList) for inner in child.modules()):
            yield from _places(child, device, f"{prefix}{name}.")
        else:
            yield prefix + name, device


def _is_layer(module: Any) -> bool:
    return not isinstance(module, torch.nn.ModuleList) and bool(module._modules)


def _index(model: Any) -> dict[str, dict[str, str]]:
    """Where on disk each offloaded tensor is. It is cast to its parameter's dtype as it is brought in."""
    maps = (getattr(getattr(module, "_hf_hook", None), "weights_map", None) for module in model.modules())
    first_map = next(weights_map for weights_map in maps if weights_map is not None)
    index: dict[str, dict[str, str]] = first_map.dataset.index
    return {name: {key: entry[key] for key in ("safetensors_file", "weight_name")} for name, entry in index.items()}


def _mapped(file: Path) -> torch.Tensor:
    tensor: torch.Tensor = next(iter(load_file(file).values()))
    return tensor
