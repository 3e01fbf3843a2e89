"""A model of transformers whose weights stay in the user's files. Each layer is read when a call reaches it.

It is called, hooked and copied like any other. ``lockstep.together`` takes many calls through it for one reading.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import torch

from inferdiff.core.errors import NotRun
from inferdiff.models.weight_source import WeightSource
from inferdiff.reference import assembly
from inferdiff.reference.layout import Layout, room_within
from inferdiff.reference.lockstep import torch_as_usual
from inferdiff.reference.precise import wide_dtype
from inferdiff.reference.weight_store import StoredTensor, WeightStore

Context = contextlib.AbstractContextManager[object]

AROUND_A_LAYER: ContextVar[Callable[[Any], Context]] = ContextVar("around a layer", default=contextlib.nullcontext)
"""Given the copy of a layer that one call is about to run, it gives a context for that. Its hooks see no other call."""

_FORWARD_HOOKS = (
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)


def streamed(source: WeightSource, device: str, dtype: str, cap: int, **implementations: str) -> Any:
    """The source's model within ``cap`` bytes. Its experts are eager, unless ``implementations`` says otherwise."""
    model = assembly.skeleton_in(source, dtype, **{"experts_implementation": "eager"} | implementations)
    layout = Layout(model)
    if not layout.layers:
        raise NotRun("the model does not fit into memory, and has no stack of layers to take one at a time")
    store = WeightStore(source, layout, room_within(cap, layout, wide_dtype(dtype).itemsize), device)
    resident = set(layout.resident)
    assembly.fill(model, source, device, lambda name, _: None if name in resident else StoredTensor.of(store, name))
    model.weight_store = store
    for name, module in model.named_modules():
        if name in layout.layers:
            module.forward = _Layer(store, name, module)
        elif f"{name}.weight" in layout.tables and type(module) is torch.nn.Linear:
            vars(module)["forward"] = _OutputLayer(store, f"{name}.weight", module)
        elif module._buffers and not module._modules and not _is_within(name, layout.layers):
            module.forward = _Forgetful(module)
    return model


def store_of(model: Any) -> WeightStore:
    store: WeightStore = model.weight_store
    return store


def widen(model: Any, dtype: torch.dtype) -> None:
    """Have the layers of a twin that computes in ``dtype`` ask for their weights in it."""
    for module in model.modules():
        if isinstance(module.forward, _Layer):
            module.forward.wide = dtype


class _Forgetful:
    """Runs a module as a copy that is thrown away.

    Some modules keep state, such as a RoPE table that has grown. It must not reach the calls that run beside this one.
    """

    def __init__(self, module: Any) -> None:
        self._module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _bare_copy(self._module, "", {})(*args, **kwargs)


class _Layer:
    """Runs a layer as a copy that holds its weights, when its turn has come."""

    def __init__(self, store: WeightStore, name: str, module: Any) -> None:
        self._store = store
        self._name = name
        self._module = module
        self.wide: torch.dtype | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        store = self._store
        with torch_as_usual():
            weights = store.layer(self._name, self.wide)
            for name in store.layout.experts[self._name]:
                expert_at = functools.partial(store.expert, self._name, name, wide=self.wide)
                weights[name] = StoredTensor.of(store, name, expert_at)
            layer = _bare_copy(self._module, f"{self._name}.", weights)
        with AROUND_A_LAYER.get()(layer):
            return layer(*args, **kwargs)


class _OutputLayer:
    """Computes the logits for a piece of the vocabulary at a time."""

    def __init__(self, store: WeightStore, name: str, module: Any) -> None:
        self._store = store
        self._name = name
        self._module = module

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        bias = self._module.bias
        logits = None
        for rows, weight in self._store.pieces(self._name):
            piece = torch.nn.functional.linear(hidden, weight, None if bias is None else bias[rows])
            if logits is None:
                logits = piece.new_empty((*piece.shape[:-1], self._module.out_features))
            logits[..., rows] = piece
        assert logits is not None
        return logits


def _bare_copy(module: Any, prefix: str, weights: Mapping[str, torch.Tensor]) -> Any:
    """A copy with the class's own ``forward``, and without the hooks that have already run around the original."""
    copy = _copy(module, prefix, weights)
    del copy.forward
    for hooks in _FORWARD_HOOKS:
        getattr(copy, hooks).clear()
    return copy


def _copy(module: Any, prefix: str, weights: Mapping[str, torch.Tensor]) -> Any:
    """A copy of a module and of all within it, with ``weights`` in place of those that are not loaded."""
    copy = object.__new__(type(module))
    state = vars(copy)
    state.update(vars(module))
    for table in ("_buffers", *_FORWARD_HOOKS):
        state[table] = state[table].copy()
    state["_parameters"] = {
        name: weights.get(prefix + name, parameter) if isinstance(parameter, StoredTensor) else parameter
        for name, parameter in module._parameters.items()
    }
    state["_modules"] = {
        name: child if child is None else _copy(child, f"{prefix}{name}.", weights)
        for name, child in module._modules.items()
    }
    return copy


def _is_within(name: str, layers: Mapping[str, object]) -> bool:
    return any(name.startswith(f"{layer}.") for layer in layers)
