"""Names for the tensors inside a model's pass, by which an engine's are paired with the reference's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from inferdiff.core.trace import Floats


class Visit(NamedTuple):
    """One call of a module within a pass."""

    module: str
    number: int
    encoder: bool


class Site(NamedTuple):
    """One tensor of a pass: the input or an output of one call of a module."""

    visit: Visit
    output: int | None
    """Which of the module's results. ``None`` is its input."""


@dataclass(frozen=True)
class Layout:
    """How the tensor at a site holds its tokens."""

    axes: tuple[int | str, ...]
    """Each axis is a fixed size, ``rows``, ``tokens``, or ``flat`` for both in one. Empty if any is none of these."""
    of_source: bool
    """Whether the tokens are the encoder's."""
    callers: tuple[Visit, ...]
    visits: int
    """How often the module runs in a pass."""
    last_only: bool
    """Whether it may hold only the last tokens, as logits do."""


Layouts = dict[Site, Layout]
"""The layout of each site, in the order of execution."""
Sketches = dict[Site, Floats]
"""For each token, a few random projections of its values, which keep distances. NaN where it was not seen."""
