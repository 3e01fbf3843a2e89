"""A model as it is stored. Each format has a subclass, and callers never ask which."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from inferdiff.core.errors import NotRun
from inferdiff.core.trace import Floats, Precision
from inferdiff.judge.floor import EPSILON
from inferdiff.models.chat_spec import ChatSpec
from inferdiff.models.facts import Fact, Facts, Mismatches
from inferdiff.models.stored_weights import StoredWeights
from inferdiff.models.text import Text
from inferdiff.models.weight_source import WeightSource


class Artifact:
    """A model's files in one format. The defaults are those of a format that can tell nothing.

    An argument ``original`` is always the transformers checkpoint that this was made from, or its folder.
    """

    path: Path
    parameters = 0
    has_tokenizer = False
    """Whether it holds a tokenizer that only its engine reads."""
    only_rounds = False
    """Whether its quantized weights are always the original's, rounded to the nearest level."""
    needs_only_a_config = False
    """Whether it holds all its weights, so that an original needs none for the checks of the runtime."""
    lacks_reference: str | None = None
    """Advice for the user, if no reference can be made of it."""

    @property
    def size(self) -> int:
        """The bytes of its weights."""
        return self.path.stat().st_size

    @property
    def commonest_type(self) -> str | None:
        """The type of most of its weights, in a format that mixes types under one name."""
        return None

    def as_checkpoint(self) -> Any:
        """Itself, if it is a ``ModelFiles``: a folder whose config transformers reads."""
        return None

    def facts(self) -> Facts:
        return {}

    def facts_beside(self, text: Text) -> dict[str, tuple[Fact, Fact]]:
        """Pairs of facts, the original tokenizer's and its own, that can only be worked out from both together."""
        return {}

    def facts_beside_files(self, original: Path) -> dict[str, tuple[Fact, Fact]]:
        """Pairs of facts, the original's and its own, that its engine reads from both in the same way."""
        return {}

    def remedy(self, wrong: Mismatches) -> tuple[list[str], str]:
        """Which of these facts can be put right without converting again, and how."""
        return [], ""

    def text(self) -> Text:
        """How to read and write its tokens without an original."""
        return Text()

    def chat_spec(self) -> ChatSpec | None:
        """What its files say about conversations. ``None`` if it has no tokenizer that inferdiff can read."""
        return None

    def fetch_weights(self) -> None:
        """Download the weights. This is a step of its own, so that a model too large is refused before it."""

    def reads_original_weights(self, original: Path) -> bool:
        """Whether ``weights`` reads those of this original, if it has any."""
        return True

    def weights(self, original: Path | None, dtype: str) -> WeightSource:
        """What an engine should compute with in ``dtype``.

        These are the original's weights, but for those that storing has changed. Without an original they are all that
        its own files say.
        """
        if original is None:
            raise NotRun("there is no reference: run `inferdiff compare ORIGINAL FILE`")
        from inferdiff.models.checkpoint_source import checkpoint_source  # late: it imports torch

        return checkpoint_source(original)

    def precision(self, dtype: str) -> Precision:
        """How it is meant to be run in ``dtype``. Some formats ask for rounded activations, or a rounded KV cache."""
        return Precision.plain(dtype)

    def input_limits(self, original: Path | None) -> dict[str, float]:
        """For the original's modules, where the rounding of their inputs clips. At zero, they are not rounded."""
        return {}

    def compare_tensors(self, original: Artifact) -> Iterable[tuple[str, bool]]:
        """Whether each tensor is the original's. Those that the reference reads from here explain no finding."""
        return ()

    def stored_weights(self, original: WeightSource) -> StoredWeights:
        """Its quantized weights, by the names of the original's parameters."""
        raise NotRun("inferdiff cannot read the quantized weights of this format")


def coarser(*dtypes: str) -> str:
    return max(dtypes, key=EPSILON.__getitem__)


def same_values(stored: Floats, true: Floats, dtype: str, step: float = 0.0) -> bool:
    """Whether two tensors are equal up to storing them in ``dtype``, or as integers that are ``step`` apart."""
    least = step + (0.0 if dtype == "float32" else 2.0**-24)  # the smallest number of float16
    return stored.shape == true.shape and bool(np.allclose(stored, true, rtol=EPSILON[dtype], atol=least))
