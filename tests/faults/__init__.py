"""A catalogue of faults to plant in the real engines, by kind. docs/reference/measurements.md has the rates.

``run(fault, *checks, **options)`` runs the suites on one. A fault in transformers can also be called on an engine, as
``plant=`` does.
"""

from faults import beams, caches, held_out, kernels, layers, masks, other_engines, positions, precision, shared, windows
from faults.entry import Fault
from faults.planting import in_fused_attention, in_inputs, replacing
from faults.running import run

__all__ = ["CATALOGUE", "HELD_OUT", "in_fused_attention", "in_inputs", "replacing", "run"]

_KINDS = (masks, positions, caches, beams, windows, kernels, precision, layers, shared, other_engines)
CATALOGUE = {each.name: each for kind in _KINDS for each in vars(kind).values() if isinstance(each, Fault)}
HELD_OUT = {each.name: each for each in vars(held_out).values() if isinstance(each, Fault)}


def __getattr__(name):
    if name not in CATALOGUE:
        raise AttributeError(f"The catalogue has no fault named {name}.")
    return CATALOGUE[name]
