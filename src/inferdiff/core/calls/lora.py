"""The call that runs a model with a LoRA adapter."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from inferdiff.core.calls.base import Call, FolderOf
from inferdiff.core.prompt import TokenPrompt
from inferdiff.core.trace import Greedy


@dataclass(frozen=True)
class GenerateWithLora(Call):
    """Greedy decoding of one batch, in which some rows get the adapter. Each output is a ``Trace``."""

    method = "with_lora"
    folder: Path
    """Holds the adapter."""
    prompts: tuple[TokenPrompt, ...]
    adapted: tuple[bool, ...]
    """For each prompt, whether it asks for the adapter or for the base model."""
    settings: Greedy

    def __post_init__(self) -> None:
        if len(self.adapted) != len(self.prompts):
            raise ValueError("each prompt must say whether it asks for the adapter")

    def relocated(self, folder_of: FolderOf) -> Self:
        return replace(self, folder=folder_of("adapter"))
