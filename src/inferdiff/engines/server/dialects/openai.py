"""A server of which nothing is known but that it has OpenAI's API."""

from __future__ import annotations

from inferdiff.engines.server.client import Client
from inferdiff.engines.server.dialects.base import Card, Dialect
from inferdiff.engines.server.dialects.mixins import TakesAdapters, TakesTokenIds


class AnyServer(Dialect, TakesTokenIds, TakesAdapters):
    """It may be a gateway before vLLM or the like, so its first request tries token ids."""

    def recognises(self, client: Client, card: Card) -> bool:
        return True
