"""The settings of a model that an engine can get wrong, and how to run the truth with one of them changed."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from inferdiff.core import suspects
from inferdiff.engines.transformers import releases

_Change = contextlib.AbstractContextManager[object]
_NO_WINDOW = 1 << 30


def settings_of(model: Any) -> dict[str, float]:
    """Those that this architecture has, with their values."""
    config, rope = _config(model), releases.whole_rope(_config(model))
    rotates = any(_frequencies(module) for module in model.modules())
    attentions, windowed = _attentions(model), "sliding_attention" in (getattr(config, "layer_types", None) or ())
    found = {
        suspects.ROPE_BASE: rotates and rope.get("full_attention", rope).get("rope_theta"),
        suspects.ROPE_SCALE: rotates,
        suspects.ATTENTION_SCALE: attentions and attentions[0].scaling,
        suspects.EPSILON: next((getattr(*each) for each in _epsilons(model)), None),
        suspects.ATTENTION_CAP: attentions and getattr(attentions[0], "attn_logit_softcapping", None),
        suspects.FINAL_CAP: getattr(config, "final_logit_softcapping", None),
        suspects.WINDOW: (windowed or not hasattr(config, "layer_types")) and getattr(config, "sliding_window", None),
        **{name: bool(_part(model, name)) for name in suspects.DECOYS},
    }
    return {name: float(value) for name, value in found.items() if value}


@contextlib.contextmanager
def changed(model: Any, name: str, factor: float) -> Iterator[None]:
    """The setting is multiplied by ``factor``. Zero takes away a soft cap or a window."""
    with contextlib.ExitStack() as stack:
        for change in _changes(model, name, factor):
            stack.enter_context(change)
        yield


def _changes(model: Any, name: str, factor: float) -> Iterator[_Change]:
    def scaled(owner: Any, field: str, otherwise: int | None = None) -> _Change:
        value = getattr(owner, field)
        return _set(owner, field, (round(value * factor) if type(value) is int else value * factor) or otherwise)

    if name in (suspects.ROPE_BASE, suspects.ROPE_SCALE):
        for module in model.modules():
            tables = {key: _slowed(table, name, factor) for key, table in _frequencies(module).items()}
            yield from [mock.patch.dict(module._buffers, tables)] * bool(tables)
    elif name == suspects.EPSILON:
        yield from (scaled(*each) for each in _epsilons(model))
    elif name == suspects.FINAL_CAP:
        yield scaled(_config(model), "final_logit_softcapping")
    elif name == suspects.WINDOW:
        yield scaled(_config(model), "sliding_window", _NO_WINDOW)
    elif name == suspects.ATTENTION_CAP:
        yield from (scaled(each, "attn_logit_softcapping") for each in _attentions(model))
    elif name == suspects.ATTENTION_SCALE or suspects.DECOYS[name][0] == "attention":
        yield from (scaled(each, "scaling") for each in _part(model, name) or _attentions(model))
    elif suspects.DECOYS[name][0] == "biases":
        yield from (mock.patch.dict(each._parameters, bias=each.bias * factor) for each in _part(model, name))
    else:
        for module in _part(model, name):
            yield module.register_forward_hook(lambda _, x, y: y * factor if torch.is_tensor(y) else None)


@contextlib.contextmanager
def _set(owner: Any, field: str, value: object) -> Iterator[None]:
    before = getattr(owner, field)
    setattr(owner, field, value)
    try:
        yield
    finally:
        setattr(owner, field, before)


def _config(model: Any) -> Any:
    return releases.decoder_config(model.config)


def _frequencies(module: Any) -> dict[str, torch.Tensor]:
    """Layers with a sliding window may have a base of their own, which is left alone."""
    tables = ((key, table) for key, table in module._buffers.items() if table is not None and table.ndim == 1)
    return {key: table for key, table in tables if key.endswith("inv_freq") and not key.startswith("sliding")}


def _slowed(table: torch.Tensor, name: str, factor: float) -> torch.Tensor:
    shares = torch.arange(len(table), dtype=table.dtype, device=table.device) / len(table)
    return table / factor ** (shares if name == suspects.ROPE_BASE else 1)


def _attentions(model: Any) -> list[Any]:
    named = (each for each in model.modules() if "Attention" in type(each).__name__)
    return [each for each in named if isinstance(getattr(each, "scaling", None), float)]


def _epsilons(model: Any) -> list[tuple[Any, str]]:
    norms = (each for each in model.modules() if "Norm" in type(each).__name__)
    return [(each, field) for each in norms for field in ("variance_epsilon", "eps") if vars(each).get(field)]


def _part(model: Any, name: str) -> list[Any]:
    """The modules of a decoy: those of one kind in one half of the layers."""
    if name not in suspects.DECOYS:
        return []
    kind, half = suspects.DECOYS[name]
    feeding = [each for each in model.modules() if re.search("(MLP|MoeBlock|DenseActDense)$", type(each).__name__)]
    projections = (each for attention in _attentions(model) for each in attention.children())
    biased = [each for each in projections if (bias := each._parameters.get("bias")) is not None and not bias.is_meta]
    modules = {"attention": _attentions(model), "MLP": feeding, "biases": biased}[kind]
    return modules[len(modules) // 2 :] if half else modules[: len(modules) // 2]
