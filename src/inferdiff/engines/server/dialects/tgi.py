"""Hugging Face's text-generation-inference, as its source describes it. It has never run with inferdiff."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from inferdiff.core.calls import Chat
from inferdiff.core.server_traits import ServerTraits
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.dialects.base import Body, Card, Dialect
from inferdiff.engines.server.served import Served, count

_OWN_STOPS = ("eos_token", "stop_sequence")


class Tgi(Dialect):
    kind = "TGI"
    traits = ServerTraits(
        takes_several_choices=False,
        # It ignores logit_bias, and its penalties are not OpenAI's.
        sampler_settings=("temperature", "top_p"),
        has_raw_logprobs=False,
    )

    def recognises(self, client: Client, card: Card) -> bool:
        return bool(card.get("owned_by") == card["id"]) and "router" in client.optional_object("/info")

    def describe(self, client: Client, served: Served, card: Card) -> Served:
        info = client.optional_object("/info")
        return replace(
            served, release=client.sanitize(info.get("version", "")), context=count(info.get("max_total_tokens"))
        )

    def sampling_fields(self, call: Chat) -> Body:
        fields = super().sampling_fields(call)
        if fields.get("top_p") == 1:
            del fields["top_p"]  # it refuses this value, which is its default
        return fields

    def in_openai_shape(self, document: Mapping[str, Any]) -> Mapping[str, Any]:
        choices = [
            choice | {"finish_reason": "stop"} if choice.get("finish_reason") in _OWN_STOPS else choice
            for choice in document.get("choices") or ()
        ]
        return {**document, "choices": choices}
