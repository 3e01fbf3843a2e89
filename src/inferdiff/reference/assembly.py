"""Put a model together from a source of weights, as ``from_pretrained`` would from a checkpoint."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch

from inferdiff.engines.transformers.loading import stays_wide
from inferdiff.models.weight_source import WeightSource

StandIn = Callable[[str, torch.Tensor], torch.Tensor | None]
"""Given a parameter's name and a tensor of its shape and dtype: what takes its place, or ``None`` to have it read."""


def skeleton_in(source: WeightSource, dtype: str, **implementations: str) -> Any:
    """The source's model on the meta device, with each parameter in the dtype that loading would give it."""
    config = copy.deepcopy(source.model.config)
    with torch.device("meta"):
        model = type(source.model)._from_config(config, dtype=getattr(torch, dtype), **implementations)
    model.to("meta")  # some ways of drawing a parameter ignore the device
    model.generation_config = copy.deepcopy(source.model.generation_config)
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and stays_wide(model, name, dtype):
            parameter.data = parameter.data.float()
    return model.eval().requires_grad_(False)


def fill(model: Any, source: WeightSource, device: str, stand_in: StandIn = lambda name, like: None) -> Any:
    """Give a model of ``skeleton_in`` its buffers and its weights, and return it."""
    _compute_buffers(model, device)
    stored = set(source.names)
    for owner, module in model.named_modules(remove_duplicate=False):
        for attribute, buffer in module._buffers.items():
            name = _joined(owner, attribute)
            if buffer is not None and name in stored:
                is_wide = buffer.is_floating_point() and stays_wide(model, name, _dtype_name(model))
                module._buffers[attribute] = source.read(name).to(device, torch.float32 if is_wide else buffer.dtype)
        for attribute, parameter in module._parameters.items():
            name = _joined(owner, attribute)
            if parameter is not None and parameter.is_meta:
                values = stand_in(name, parameter)
                if values is None:
                    values = source.read(name, device=device).to(device, parameter.dtype)
                module._parameters[attribute] = torch.nn.Parameter(values, requires_grad=False)
    return model


def _compute_buffers(model: Any, device: str) -> None:
    """Give the buffers their values from the config, as for RoPE. The parameters are still on the meta device."""
    for module in model.modules():
        for attribute, buffer in module._buffers.items():
            if buffer is not None:
                module._buffers[attribute] = torch.zeros_like(buffer, device="cpu")
        module._is_hf_initialized = False
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    model.initialize_weights()
    for module in model.modules():
        for attribute, buffer in module._buffers.items():
            if buffer is not None:
                module._buffers[attribute] = buffer.to(device)


def _dtype_name(model: Any) -> str:
    return str(model.config.dtype).removeprefix("torch.")


def _joined(owner: str, attribute: str) -> str:
    return f"{owner}.{attribute}" if owner else attribute
