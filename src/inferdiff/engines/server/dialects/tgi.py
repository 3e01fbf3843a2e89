"""Hugging Face's text-generation-inference, as its source describes it. It has never run with inferdiff."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from inferdiff.core.calls import Chat
from inferdiff.core.server_traits import ServerTraits
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.dialects.openai import Body, Dialect
from inferdiff.engines.server.served import Served, count

_OWN_STOPS = ("eos_token", "stop_sequence")


class Tgi(Dialect):
    kind = "TGI"
    traits = ServerTraits(
        takes_token_ids=False,
        takes_several_choices=False,
        # It ignores logit_bias, and its penalties are not OpenAI's.
        sampler_settings=("temperature", "top_p"),
        has_raw_logprobs=False,
    )

    def is_spoken(self, client: Client, card: Mapping[str, Any]) -> bool:
        return bool(card.get("owned_by") == card["id"]) and "router" in client.optional("/info")

    def described(self, client: Client, served: Served, card: Mapping[str, Any]) -> Served:
        said = client.optional("/info")
        return replace(
            served, release=client.shown(said.get("version", "")), context=count(said.get("max_total_tokens"))
        )

    def _named(self, call: Chat) -> Body:
        """It refuses a top_p of 1, which is its default."""
        return {name: value for name, value in super()._named(call).items() if (name, value) != ("top_p", 1)}

    def in_openai_shape(self, part: Mapping[str, Any]) -> Mapping[str, Any]:
        choices = [
            choice | {"finish_reason": "stop"} if choice.get("finish_reason") in _OWN_STOPS else choice
            for choice in part.get("choices") or ()
        ]
        return {**part, "choices": choices}
