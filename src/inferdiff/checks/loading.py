"""Load the reference that goes with an engine, and refuse a model that is too large or that could show no fault."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from inferdiff import cache
from inferdiff.checks.sources import Sources
from inferdiff.core.budget import SMALL
from inferdiff.core.errors import NotRun
from inferdiff.core.interfaces import EngineInfo, Reference
from inferdiff.core.trace import Floats, Forced
from inferdiff.engines.hosts import Host
from inferdiff.engines.mixins import RunsLocally, RunsOriginals
from inferdiff.engines.plugin import CHECKPOINT, EnginePlugin, Load
from inferdiff.inputs.tokens import Inputs
from inferdiff.judge.floor import distance
from inferdiff.models import memory
from inferdiff.models.weight_source import WeightSource

if TYPE_CHECKING:
    from inferdiff.models.lora import Lora


def too_large(sources: Sources, plugin: EnginePlugin, device: str, dtype: str) -> str | None:
    """Why the model does not fit in memory, or ``None`` if it does.

    Only the engine must fit, since a reference can be offloaded. But inferdiff converts a model in the CPU's memory.
    """
    if not isinstance(plugin, RunsLocally):
        return None
    converts_the_original = sources.given is sources.original and plugin.formats[0] != CHECKPOINT
    dequantizes_the_candidate = sources.original is None
    if converts_the_original or dequantizes_the_candidate:
        converted_dtype = plugin.reference_dtype(dtype, sources.given)
        if reason := memory.too_large(sources.parameters, "cpu", converted_dtype):
            return reason
    return memory.too_large(sources.parameters, device, plugin.size_dtype(dtype))


def load_reference(
    plugin: EnginePlugin, load: Load, sources: Sources, new_host: Callable[[], Host], lora: Lora | None
) -> Reference:
    """The original's model, with its weights as the candidate should hold them, and any adapter merged in."""
    own_reference = plugin.own_reference(load, new_host)
    if own_reference is not None:
        return own_reference
    from inferdiff.reference.truth import TransformersReference  # late: it imports torch

    dtype = plugin.reference_dtype(load.dtype, load.artifact)
    placement = memory.reference_placement(sources.parameters, load.device, dtype)
    source = plugin.reference_weights(load)
    if lora:
        source = lora.merged(source)
    folder = source.folder or _assembled(source, dtype)
    changed = ((name, source.read(name)) for name in (source.changed if source.folder else ()))
    weights = ((name, (values.float() if values.is_floating_point() else values).numpy()) for name, values in changed)
    if isinstance(plugin, RunsOriginals) and load.options.python:
        # Of the same release as the engine, so that a finding is a fault of that release and not a change since.
        factory = "inferdiff.reference.truth:TransformersReference"
        return load.host.build_reference(factory, folder, load.device, dtype, **placement, weights=list(weights))
    return TransformersReference(
        folder,
        load.device,
        dtype,
        **placement,
        weights=weights,
        store=None if sources.parameters < SMALL else cache.passes(),
        input_limits=load.artifact.input_limits(load.original.folder if load.original else None),
        vocabulary=sources.trimmed_vocabulary(load.artifact),
    )


def _assembled(source: WeightSource, dtype: str) -> Any:
    """The model of a source that has no checkpoint to load."""
    model = source.model
    tensors = {name: source.read(name) for name in source.names}
    settings = {"config": model.config, "generation_config": model.generation_config, "dtype": dtype}
    return type(model).from_pretrained(None, state_dict=tensors, **settings)


def completed_info(info: EngineInfo, original: EngineInfo | None) -> EngineInfo:
    """An engine's account of a model, completed with what only the original's config tells."""
    if original is None:
        return replace(info, lacks=info.lacks | {"rope_switch": "only an original says where RoPE changes"})
    return replace(
        info,
        end_tokens=original.end_tokens,
        rope_switch=original.rope_switch,
        most_keys=original.most_keys,
        attention_features=original.attention_features,
        vocabulary=min(info.vocabulary, original.vocabulary),
        context=min(filter(None, (info.context, original.context)), default=None),
        lacks=original.lacks | info.lacks,
    )


def require_attention_to_input(reference: Reference, inputs: Inputs) -> None:
    """Refuse a model that ignores its prompt. It agrees with itself on every path, which proves nothing."""
    size = inputs.vocabulary

    def logits_with(shift: int) -> Floats:
        prompt = (size // 2 + shift, size // 3 + shift, size // 4 + shift)
        logits, _ = reference.next_logits(prompt, [(size // 5,)], Forced(1))
        return logits

    first = logits_with(shift=0)
    second = logits_with(shift=1)
    if np.isfinite(first.max()) and distance(first, second)[0] <= 1e-6 * max(float(first.max()), 1.0):
        raise NotRun("the model's output does not depend on its prompt, so no comparison could fail")
