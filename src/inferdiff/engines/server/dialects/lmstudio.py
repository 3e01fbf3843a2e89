"""LM Studio, as its documentation describes it. It has never run with inferdiff."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from inferdiff.core.server_traits import ServerTraits
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.dialects.base import Card, Dialect
from inferdiff.engines.server.dialects.mixins import TakesTokenIds
from inferdiff.engines.server.served import Served, find_object

_FLOATS = {"bf16": "bfloat16", "f16": "float16", "fp16": "float16", "f32": "float32", "fp32": "float32"}


class LmStudio(Dialect, TakesTokenIds):
    kind = "LM Studio"
    _format = "gguf"
    traits = ServerTraits(runs_ggml=True)

    def recognises(self, client: Client, card: Card) -> bool:
        if card.get("owned_by") != "organization_owner":
            return False
        return bool(_own_card(client, card["id"]).get("compatibility_type") == self._format)

    def describe(self, client: Client, served: Served, card: Card) -> Served:
        stored = client.sanitize(_own_card(client, served.model).get("quantization") or "")
        dtype = _FLOATS.get(stored.lower())
        return replace(served, dtype=dtype, quantization=None if dtype else stored or None)


class LmStudioOnMlx(LmStudio):
    kind = "LM Studio on MLX"
    _format = "mlx"
    traits = ServerTraits()


def _own_card(client: Client, model: str) -> dict[str, Any]:
    """The model's card in LM Studio's own API, which says more than the one at /v1/models."""
    return find_object(client.optional_object("/api/v0/models").get("data"), "id", model)
