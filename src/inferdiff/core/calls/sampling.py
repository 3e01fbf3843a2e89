"""The calls that pick tokens under a sampler, in an engine that shows its logits. Each output is a ``Drawn``."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

from inferdiff.core.calls.base import Call, FolderOf
from inferdiff.core.prompt import TokenPrompt
from inferdiff.core.sampler import Sampler, StopStrings
from inferdiff.core.trace import Beam, Decoding, Greedy


@dataclass(frozen=True)
class _Picking(Call):
    """A call whose result is one flat list, with the sequences of each prompt one after the other."""

    prompts: tuple[TokenPrompt, ...]

    def rows(self, result: Any) -> list[list[Any]]:
        rows: list[list[Any]] = [[] for _ in self.prompts]
        for index, sequence in enumerate(result):
            rows[index * len(rows) // len(result)].append(sequence)
        return rows


@dataclass(frozen=True)
class Sample(_Picking):
    """Random sampling of ``choices`` sequences for each prompt.

    It has no promise of its own, because it may take the tokens of several calls to tell a wrong distribution.
    """

    method = "sample"
    settings: Greedy
    sampler: Sampler
    seed: int = 0
    choices: int = 1


@dataclass(frozen=True)
class DecodeWithOptions(_Picking):
    """Decoding without chance, under penalties, bans and stop strings. It shows the scores before and after them."""

    settings: Decoding
    options: Sampler | None
    """With ``None`` the call names none, and those of the checkpoint's generation_config.json apply."""
    stop: StopStrings | None = None

    @property
    def keeps_its_settings(self) -> bool:
        """Once a fault is fixed, its call must still get as far as the stop string, and have an end token to pad."""
        return self.stop is not None

    def relocated(self, folder_of: FolderOf) -> Self:
        if self.stop is None:
            return self
        return replace(self, stop=StopStrings(self.stop.strings, folder_of("tokenizer")))


@dataclass(frozen=True)
class GenerateWithOptions(DecodeWithOptions):
    """Greedy decoding under options."""

    method = "generate_with_options"
    settings: Greedy


@dataclass(frozen=True)
class SearchWithOptions(DecodeWithOptions):
    """Beam search under options. Its outputs for a prompt are the beams, the best first."""

    method = "search_with_options"
    settings: Beam
