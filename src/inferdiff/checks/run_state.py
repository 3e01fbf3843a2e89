"""What checks keep for a whole run. A subject lives only until the next one is loaded."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from inferdiff.core.target import Target


@dataclass
class RunState:
    plain_decoding_agrees: dict[Target, bool] = field(default_factory=dict)
    """The verdict on plain decoding over many positions, for the targets that have one."""
    has_recorded_a_pool: bool = False
    """Whether a recording, which has one target, has the sequences for that verdict."""
    equal_tensors: dict[tuple[str, Path], dict[str, bool]] = field(default_factory=dict)
    """By model and candidate file: whether each tensor is the original's."""
    corpus_passes: dict[tuple[str, str, str], dict[Target, Any]] = field(default_factory=dict)
    """By original, device and corpus: the ``Pass`` that each quantized model took part in."""
