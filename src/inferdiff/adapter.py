"""What a package implements to have its engine checked. docs/reference/python.md has the contract.

This module is public, and needs only Python 3.10. A later release may add optional methods and attributes. It calls the
existing ones of an adapter as that adapter's ``contract`` says.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

__all__ = ["Adapter", "Output"]


@dataclass(frozen=True, eq=False)
class Output:
    """The tokens generated after one prompt, with their scores before any penalty, mask or temperature."""

    tokens: ArrayLike
    _: KW_ONLY
    logits: ArrayLike | None = None
    """For each token, the row that it was chosen from. Log-probabilities over the whole vocabulary do as well."""
    logprobs: ArrayLike | None = None
    """Or else each token's own log-probability, which shows less."""


class Adapter:
    """One model in one engine. Name the subclass in an entry point of the group ``inferdiff.engines``.

    No call may depend on the calls before it. ``NotImplementedError`` makes a check ``not-run``, with its message as
    the reason. Any other exception is a crash of the engine.
    """

    contract: ClassVar[int]
    """The version of this interface that the adapter is written for: 1."""
    dtypes: ClassVar[Sequence[str]] = ("float32",)
    """What the engine can compute in, of float32, float16 and bfloat16."""
    devices: ClassVar[Sequence[str]] = ("cpu",)
    """What it can run on, of cpu and cuda."""
    version: ClassVar[str] = ""
    """The engine's release, if that is not the version of the adapter's package."""
    cache_dtype: str | None = None
    """What keys and values are stored in, if that is not the model's dtype."""

    def __init__(self, folder: Path, device: str, dtype: str) -> None:
        """Load the transformers checkpoint in ``folder``."""

    def generate(self, prompt: list[int], new_tokens: int, end_tokens: list[int]) -> Output:
        """Decode greedily, until there are ``new_tokens`` or the last is one of ``end_tokens``. It is required."""
        raise NotImplementedError

    def generate_batch(self, prompts: list[list[int]], new_tokens: int, end_tokens: list[int]) -> Sequence[Output]:
        """Decode prompts of different lengths in one batch."""
        raise NotImplementedError

    def generate_in_chunks(self, prompt: list[int], new_tokens: int, end_tokens: list[int], chunk: int) -> Output:
        """Decode after feeding the prompt ``chunk`` tokens at a time."""
        raise NotImplementedError

    def logits(self, tokens: list[int]) -> ArrayLike:
        """One pass of a decoder-only model: for each token, the row of logits for the token after it."""
        raise NotImplementedError
