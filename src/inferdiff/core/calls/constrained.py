"""The calls that drive Outlines on a model."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from inferdiff.core.calls.base import Call, FolderOf
from inferdiff.core.prompt import TextPrompt
from inferdiff.core.trace import Constraint, Tokens


@dataclass(frozen=True)
class OutlinesCall(Call):
    """What it takes to set Outlines up."""

    tokenizer: Path
    """The folder of the tokenizer that Outlines gets."""
    compiles: bool
    """Whether Outlines may compile its masking kernel, which takes half a minute on a CPU."""

    def relocated(self, folder_of: FolderOf) -> Self:
        return replace(self, tokenizer=folder_of("tokenizer"))


@dataclass(frozen=True)
class GenerateConstrained(OutlinesCall):
    """Greedy decoding of the prompts in one batch, under a constraint or none. Each output is a ``Masked``."""

    method = "generate_constrained"
    prompts: tuple[TextPrompt, ...]
    constraint: Constraint | None
    new_tokens: int
    no_pad: bool = field(default=False, metadata={"label": "a tokenizer without a pad token"})
    spare: bool = field(default=False, metadata={"label": "a model with more tokens than its tokenizer"})


@dataclass(frozen=True)
class FirstBanned(OutlinesCall):
    """Feeds given outputs to the mask. For each, the result has the first position that the mask bans, or ``None``."""

    method = "first_banned"
    constraint: Constraint
    """A list of choices."""
    outputs: tuple[Tokens, ...]
    """Each choice, with one token for each of its characters."""

    def rows(self, result: Any) -> list[list[Any]]:
        return []  # positions are plain numbers, which the recorder cannot tell apart
