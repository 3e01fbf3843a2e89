"""The reference while a server is recorded: it has the model's config, and every pass is left to a later run."""

from __future__ import annotations

from typing import Any, NoReturn

from inferdiff.core.deferral import Deferral
from inferdiff.core.errors import Postponed
from inferdiff.engines.transformers.loading import describe
from inferdiff.models.weight_source import WeightSource


class AbsentReference:
    """Checks take it for a streamed one, so each goes on to send all that it can without the model's scores."""

    def __init__(self, source: WeightSource, deferral: Deferral) -> None:
        self.info = describe(source.model)
        self.deferral = deferral
        deferral.sweepers.append(self)
        deferral.is_recording = True

    def _postpone(self, *arguments: Any) -> NoReturn:
        self.deferral.misses += 1
        raise Postponed("a recording is judged later")

    rescore = totals = best_tokens = next_logits = altered = freely_routed = sweep = _postpone

    def settings(self) -> dict[str, float]:
        return {}

    def expect(self, *arguments: Any) -> None:
        """No sweep is to come."""

    def forget(self) -> None:
        """It has kept nothing."""
