"""A model in an engine, and one device and dtype of that."""

from __future__ import annotations

from dataclasses import dataclass

from inferdiff.engines.server.describing import Served
from inferdiff.engines.spec import EngineSpec

ANY_DTYPE = "any"
"""The dtype of a check that runs no weights."""


@dataclass(frozen=True)
class Target:
    model: str
    engine: str
    device: str
    dtype: str

    def __str__(self) -> str:
        return f"{self.model}-{self.engine}-{self.device}-{self.dtype}"


@dataclass(frozen=True)
class Pairing:
    model: str
    engine: str
    spec: EngineSpec
    dtypes: tuple[str, ...]
    offers: frozenset[str]
    quantized: tuple[str, ...]
    """The dtypes in which it is a quantized model."""
    served: Served | None = None
