"""What a release of transformers has made of a checkpoint's ``config.json``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class LoadedConfig:
    release: str
    numbers: dict[str, int | float]
    """The numeric fields of the text model's config."""
    rope: dict[str, Any]
    """Its ``rope_parameters``, as transformers 5 lays them out."""
