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
_MLP_CLASS = re.compile("(MLP|MoeBlock|DenseActDense)$")


def settings_of(model: Any) -> dict[str, float]:
    """The settings that this architecture has, with their values."""
    config = _config(model)
    rope = releases.whole_rope(config)
    attentions = _attentions(model)
    epsilons = _epsilons(model)
    rotates = any(_frequencies(module) for module in model.modules())
    uses_a_window = not hasattr(config, "layer_types") or "sliding_attention" in (config.layer_types or ())
    settings = {
        suspects.ROPE_BASE: rope.get("full_attention", rope).get("rope_theta") if rotates else None,
        suspects.ROPE_SCALE: 1.0 if rotates else None,
        suspects.ATTENTION_SCALE: attentions[0].scaling if attentions else None,
        suspects.EPSILON: getattr(*epsilons[0]) if epsilons else None,
        suspects.ATTENTION_CAP: getattr(attentions[0], "attn_logit_softcapping", None) if attentions else None,
        suspects.FINAL_CAP: getattr(config, "final_logit_softcapping", None),
        suspects.WINDOW: getattr(config, "sliding_window", None) if uses_a_window else None,
        **{name: 1.0 for name in suspects.DECOYS if _decoy_modules(model, name)},
    }
    return {name: float(value) for name, value in settings.items() if value}


@contextlib.contextmanager
def changed(model: Any, name: str, factor: float) -> Iterator[None]:
    """Within, one setting of the model is multiplied by ``factor``. Zero takes away a soft cap or a window."""
    with contextlib.ExitStack() as stack:
        for change in _changes(model, name, factor):
            stack.enter_context(change)
        yield


def _changes(model: Any, name: str, factor: float) -> Iterator[_Change]:
    def scaled(owner: Any, field: str, instead_of_zero: int | None = None) -> _Change:
        value = getattr(owner, field)
        product = round(value * factor) if type(value) is int else value * factor
        return _set(owner, field, product or instead_of_zero)

    def scale_output(_module: Any, _inputs: Any, output: Any) -> Any:
        return output * factor if torch.is_tensor(output) else None

    if name in (suspects.ROPE_BASE, suspects.ROPE_SCALE):
        for module in model.modules():
            tables = {key: _slowed(table, name, factor) for key, table in _frequencies(module).items()}
            if tables:
                yield mock.patch.dict(module._buffers, tables)
    elif name == suspects.EPSILON:
        for norm, field in _epsilons(model):
            yield scaled(norm, field)
    elif name == suspects.FINAL_CAP:
        yield scaled(_config(model), "final_logit_softcapping")
    elif name == suspects.WINDOW:
        yield scaled(_config(model), "sliding_window", _NO_WINDOW)
    elif name == suspects.ATTENTION_CAP:
        for attention in _attentions(model):
            yield scaled(attention, "attn_logit_softcapping")
    elif name == suspects.ATTENTION_SCALE or suspects.DECOYS[name][0] == "attention":
        for attention in _decoy_modules(model, name) or _attentions(model):
            yield scaled(attention, "scaling")
    elif suspects.DECOYS[name][0] == "biases":
        for projection in _decoy_modules(model, name):
            yield mock.patch.dict(projection._parameters, bias=projection.bias.double() * factor)
    else:
        for mlp in _decoy_modules(model, name):
            yield mlp.register_forward_hook(scale_output)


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
    """A module's tables of rotary frequencies. Sliding layers may have a base of their own, which is left alone."""
    tables = ((key, table) for key, table in module._buffers.items() if table is not None and table.ndim == 1)
    return {key: table for key, table in tables if key.endswith("inv_freq") and not key.startswith("sliding")}


def _slowed(table: torch.Tensor, name: str, factor: float) -> torch.Tensor:
    """Rotary frequencies as they are after the base, or else the linear scale, is multiplied by ``factor``."""
    shares = torch.arange(len(table), dtype=table.dtype, device=table.device) / len(table)
    return table / factor ** (shares if name == suspects.ROPE_BASE else 1)


def _attentions(model: Any) -> list[Any]:
    named = (module for module in model.modules() if "Attention" in type(module).__name__)
    return [module for module in named if isinstance(getattr(module, "scaling", None), float)]


def _epsilons(model: Any) -> list[tuple[Any, str]]:
    """Each norm, with the name of its attribute that holds the epsilon."""
    norms = (module for module in model.modules() if "Norm" in type(module).__name__)
    return [(module, field) for module in norms for field in ("variance_epsilon", "eps") if vars(module).get(field)]


def _decoy_modules(model: Any, name: str) -> list[Any]:
    """The modules of a decoy: those of one kind in one half of the layers."""
    if name not in suspects.DECOYS:
        return []
    kind, half = suspects.DECOYS[name]
    if kind == "attention":
        modules = _attentions(model)
    elif kind == "MLP":
        modules = [module for module in model.modules() if _MLP_CLASS.search(type(module).__name__)]
    else:
        modules = [child for attention in _attentions(model) for child in attention.children() if _has_a_bias(child)]
    middle = len(modules) // 2
    return modules[middle:] if half else modules[:middle]


def _has_a_bias(module: Any) -> bool:
    return module._parameters.get("bias") is not None
