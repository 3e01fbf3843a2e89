"""What one check runs on."""

from __future__ import annotations

from dataclasses import dataclass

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
