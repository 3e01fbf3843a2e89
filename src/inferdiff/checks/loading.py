"""Load the reference that goes with an engine, and refuse a model that is too large or that could show no fault."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from inferdiff import cache
from inferdiff.checks.sources import Sources
from inferdiff.core.budget import SMALL
from inferdiff.core.deferral import Deferral, each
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

    Only the engine must fit, since a reference can be streamed. But inferdiff converts a model in the CPU's memory.
    """
    if not isinstance(plugin, RunsLocally):
        return None
    converts_the_original = sources.given is sources.original and plugin.formats[0] != CHECKPOINT
    if converts_the_original:
        converted_dtype = plugin.reference_dtype(dtype, sources.given)
        if reason := memory.too_large(sources.parameters, "cpu", converted_dtype):
            return reason
    return memory.too_large(sources.parameters, device, plugin.size_dtype(dtype))


def load_reference(
    plugin: EnginePlugin,
    load: Load,
    sources: Sources,
    new_host: Callable[[], Host],
    lora: Lora | None,
    deferral: Deferral,
) -> Reference:
    """The original's model, with its weights as the candidate should hold them, and any adapter merged in."""
    own_reference = plugin.own_reference(load, new_host)
    if own_reference is not None:
        return own_reference
    from inferdiff.reference.opening import open_reference  # late: it imports torch

    dtype = plugin.reference_dtype(load.dtype, load.artifact)
    source = plugin.reference_weights(load)
    if load.options.records:
        from inferdiff.reference.absent import AbsentReference

        return AbsentReference(source, deferral)
    if lora:
        source = lora.merged(source)
    if isinstance(plugin, RunsOriginals) and load.options.python:
        return _in_the_engines_worker(load, source, sources.parameters, dtype)
    return open_reference(
        source,
        sources.parameters,
        load.device,
        dtype,
        cap=load.options.memory,
        deferral=deferral,
        store=None if sources.parameters < SMALL else cache.passes(),
        input_limits=load.artifact.input_limits(load.original.folder if load.original else None),
        vocabulary=sources.trimmed_vocabulary(load.artifact),
    )


def _in_the_engines_worker(load: Load, source: WeightSource, parameters: int, dtype: str) -> Reference:
    """A reference of the engine's own release, so that a finding is a fault of that release and not a change since."""
    room = memory.room_for_reference(parameters, load.device, dtype, load.options.memory)
    if memory.must_stream(parameters, dtype, room):
        raise NotRun("the reference does not fit beside the engine, and under --python it cannot stream its layers")
    return load.host.build_reference(
        "inferdiff.reference.truth:TransformersReference",
        source.folder,
        load.device,
        dtype,
        resident_truth=memory.holds_a_wide_copy(parameters, dtype, room),
        room=memory.free_bytes(load.device),
        weights=list(source.changed_values()),
    )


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

    first, second = each(logits_with, (0, 1))
    if np.isfinite(first.max()) and distance(first, second)[0] <= 1e-6 * max(float(first.max()), 1.0):
        raise NotRun("the model's output does not depend on its prompt, so no comparison could fail")
