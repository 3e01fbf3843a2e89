"""A catalogue of faults to plant in the real engines, by kind. docs/reference/measurements.md has the rates.

``run(fault, *checks, **options)`` runs the suites on one. A fault in transformers can also be called on an engine, as
``plant=`` does.
"""

import pytest

from faults import beams, caches, held_out, kernels, layers, masks, other_engines, positions, precision, shared, windows
from faults.entry import Fault
from faults.planting import in_fused_attention, in_inputs, replacing
from faults.running import assert_caught, run

__all__ = [
    "CATALOGUE",
    "HELD_OUT",
    "as_parameters",
    "assert_caught",
    "in_fused_attention",
    "in_inputs",
    "replacing",
    "run",
]

_KINDS = (masks, positions, caches, beams, windows, kernels, precision, layers, shared, other_engines)
CATALOGUE = {each.name: each for kind in _KINDS for each in vars(kind).values() if isinstance(each, Fault)}
HELD_OUT = {each.name: each for each in vars(held_out).values() if isinstance(each, Fault)}


def as_parameters(*, pinned):
    """For ``parametrize``: the faults that need a pinned engine, or else all the others."""
    parameters = []
    for name, fault in (CATALOGUE | HELD_OUT).items():
        if fault.needs_a_pinned_engine == pinned:
            reason = f"this transformers cannot have the fault: {fault.obstacle}"
            parameters.append(
                pytest.param(fault, id=name, marks=pytest.mark.skipif(bool(fault.obstacle), reason=reason))
            )
    return parameters


def __getattr__(name):
    if name not in CATALOGUE:
        raise AttributeError(f"The catalogue has no fault named {name}.")
    return CATALOGUE[name]
