"""Whether a model's activations fit the range of a fixed-point compute type."""

from __future__ import annotations

import contextlib
from typing import Any

from inferdiff.core.interfaces import Reference
from inferdiff.core.trace import INTEGERS, Trace
from inferdiff.reference.truth import TransformersReference

_LARGEST_INT16 = 2**15 - 1


def is_clipped(reference: Reference, trace: Trace) -> bool:
    """Whether, on the trace's tokens, a true input of a matrix product lies beyond the compute type's range."""
    steps, span = INTEGERS.get(trace.precision.activations, (1, None))
    if span != "fixed" or not isinstance(reference, TransformersReference):
        return False
    sizes: list[float] = []

    def note_size(_module: object, inputs: Any) -> None:
        sizes.append(float(inputs[0].abs().max()))

    with contextlib.ExitStack() as hooks:
        for module in reference.truth.modules():
            if type(module).__name__ in ("Linear", "Conv1D"):
                hooks.enter_context(module.register_forward_pre_hook(note_size))
        reference.run_here(reference.pass_for_next(trace.prompt, [trace.tokens[:-1]], trace.settings))
    return max(sizes, default=0.0) * steps > _LARGEST_INT16
