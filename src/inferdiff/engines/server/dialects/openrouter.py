"""OpenRouter, as its documentation describes it. It has never run with inferdiff."""

from __future__ import annotations

from collections.abc import Mapping

from inferdiff.core.calls import Chat
from inferdiff.core.errors import UsageError
from inferdiff.core.server_traits import ServerTraits
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.dialects.base import Body, Card, Dialect
from inferdiff.engines.server.dialects.mixins import ServesUnlistedModels
from inferdiff.engines.server.served import Served


class OpenRouter(Dialect, ServesUnlistedModels):
    """A model is named ``MODEL@PROVIDER``, so that results tell its providers apart."""

    kind = "OpenRouter"
    traits = ServerTraits(takes_several_choices=False)

    def recognises(self, client: Client, card: Card) -> bool:
        return "canonical_slug" in card

    def card_for(self, cards: Mapping[str, Card], wanted: str) -> Card | None:
        """Its list comes in pages, so a model need not be in it."""
        if not any("canonical_slug" in card for card in cards.values()):
            return None
        model, _, provider = wanted.rpartition("@")
        if not (model and provider):
            raise UsageError(
                "OpenRouter spreads requests over providers, which run different engines and weights. "
                f"Name one after the model: --served-model {wanted.rstrip('@')}@PROVIDER"
            )
        return {"id": wanted, "canonical_slug": model}

    def request(self, served: Served, call: Chat) -> tuple[str, Body]:
        path, body = super().request(served, call)
        model, _, provider = served.model.rpartition("@")
        return path, body | {"model": model, "provider": {"only": [provider], "allow_fallbacks": False}}
