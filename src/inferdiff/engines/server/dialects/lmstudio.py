"""LM Studio, as its documentation describes it. It has never run with inferdiff."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from inferdiff.core.server_traits import ServerTraits
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.dialects.openai import Dialect
from inferdiff.engines.server.served import Served, within

_FLOATS = {"bf16": "bfloat16", "f16": "float16", "fp16": "float16", "f32": "float32", "fp32": "float32"}


class LmStudio(Dialect):
    kind = "LM Studio"
    _format = "gguf"
    traits = ServerTraits(runs_ggml=True)

    def is_spoken(self, client: Client, card: Mapping[str, Any]) -> bool:
        if card.get("owned_by") != "organization_owner":
            return False
        return bool(_own_card(client, card["id"]).get("compatibility_type") == self._format)

    def described(self, client: Client, served: Served, card: Mapping[str, Any]) -> Served:
        stored = client.shown(_own_card(client, served.model).get("quantization") or "")
        dtype = _FLOATS.get(stored.lower())
        return replace(served, dtype=dtype, quantization=None if dtype else stored or None)


class LmStudioOnMlx(LmStudio):
    kind = "LM Studio on MLX"
    _format = "mlx"
    traits = ServerTraits()


def _own_card(client: Client, model: str) -> dict[str, Any]:
    listed = client.optional("/api/v0/models").get("data")
    cards = listed if isinstance(listed, list) else ()
    return next((card for card in cards if within(card, "id") == model), {})
