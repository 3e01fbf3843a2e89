"""Ways to plant a fault. Each makes a function that takes an engine, and changes its model or what that model runs."""

import contextlib
import functools
import inspect
from unittest import mock

from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from inferdiff.engines.transformers.releases import cache_in


def during_calls(engine, patch):
    """Apply a patch to the library only while this engine runs, so that the reference stays healthy."""
    call = engine._call

    @contextlib.contextmanager
    def faulty(*arguments):
        with patch(), call(*arguments) as path:
            yield path

    engine._call = faulty


def replacing(owner, name, wrap):
    """A fault that replaces a method with ``wrap(original, *arguments)``. A static one is passed its instance too."""

    def patch():
        method = getattr(owner, name)
        is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)  # that differs between releases
        original = (lambda _, *a, **k: method(*a, **k)) if is_static else method
        return mock.patch.object(owner, name, lambda *a, **k: wrap(original, *a, **k))

    return functools.wraps(wrap)(lambda engine: during_calls(engine, patch))


def instead_of(owner, name):
    return functools.partial(replacing, owner, name)


def in_fused_attention(change):
    """A fault in the fast kernel alone. ``change`` edits the arguments of each call."""

    @functools.wraps(change)
    def plant(engine):
        attend = ALL_ATTENTION_FUNCTIONS["sdpa"]

        def faulty(module, query, key, value, mask, **more):
            call = {"query": query, "key": key, "value": value, "attention_mask": mask, **more}
            change(module, call)
            return attend(module, **call)

        during_calls(engine, lambda: mock.patch.dict(ALL_ATTENTION_FUNCTIONS._local_mapping, {"sdpa": faulty}))

    return plant


def in_the_model(change):
    """``change`` edits a model. Planted in a reference, it edits both of its passes."""

    @functools.wraps(change)
    def plant(side):
        for model in filter(None, (side.model, getattr(side, "truth", None))):
            change(model)

    return plant


def in_inputs(change):
    """A fault in what the model is fed. ``change`` edits the arguments of each forward pass."""
    return before("")(functools.wraps(change)(lambda module, arguments, call: change(call)))


def before(path):
    """The function gets a module, its arguments and its keywords. It edits the keywords, or returns new arguments."""

    def decorate(change):
        def hook(module, arguments, call):
            return change(module, arguments, call) or arguments, call

        return _hooking(path, change, lambda module: module.register_forward_pre_hook(hook, with_kwargs=True))

    return decorate


def after(path):
    """The function gets a module, its arguments and its output, and returns the faulty output."""
    return lambda change: _hooking(path, change, lambda module: module.register_forward_hook(change))


def state_of(call, kind, layer):
    """A Mamba layer's ``conv`` or ``recurrent`` state, if the call has a cache and that holds one."""
    cache = cache_in(call)
    return None if cache is None else getattr(cache.layers[layer], f"{kind}_states")[0]


def _hooking(path, change, register):
    plant = in_the_model(functools.wraps(change)(lambda model: register(model.get_submodule(path))))
    plant.module = path or None
    return plant
