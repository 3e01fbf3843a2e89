"""mlx_lm.server. It takes only text, and lists either the chosen tokens or the likeliest, but never both."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from inferdiff.core.calls import Chat
from inferdiff.core.sampler import Rules
from inferdiff.core.server_traits import ServerTraits
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.dialects.base import Body, Card, Dialect
from inferdiff.engines.server.dialects.mixins import ServesUnlistedModels
from inferdiff.engines.server.served import Served, within

DEFAULT_MODEL = "default_model"
"""Its name for the model of its command line, with the adapter that is named there."""
_FIELDS_OF_A_CARD = {"id", "object", "created"}
_MOST_TOP_LOGPROBS = 11
_SPACE = "\u2581"
"""How SentencePiece spells a space."""
_VISIBLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_INVISIBLE = [byte for byte in range(0x100) if byte not in _VISIBLE]
_BYTES = {chr(byte): byte for byte in _VISIBLE} | {chr(0x100 + rank): byte for rank, byte in enumerate(_INVISIBLE)}
"""The byte that each character stands for in a vocabulary of bytes. A check of a URL may lack ``tokenizers``."""


class MlxServer(Dialect, ServesUnlistedModels):
    kind = "mlx_lm.server"
    traits = ServerTraits(
        takes_several_choices=False,
        # It also has penalties, but they look back at 20 tokens only.
        sampler_settings=("temperature", "top_p", "top_k", "min_p", "logit_bias"),
        sampler_rules=(Rules(("top_p", "min_p", "top_k", "temperature")),),
        has_raw_logprobs=False,
        survives_a_cached_prompt=False,  # the thread that generates dies, and every later request fails
    )

    def recognises(self, client: Client, card: Card) -> bool:
        return card.keys() == _FIELDS_OF_A_CARD and "status" in client.optional_object("/health")

    def card_for(self, cards: Mapping[str, Card], wanted: str) -> Card | None:
        if wanted != DEFAULT_MODEL or any(card.keys() != _FIELDS_OF_A_CARD for card in cards.values()):
            return None
        return dict.fromkeys(_FIELDS_OF_A_CARD) | {"id": wanted}

    def request(self, served: Served, call: Chat) -> tuple[str, Body]:
        """Only a greedy completion of text asks for the likeliest tokens, since the best of them is the chosen one."""
        settings = call.settings
        path, body = super().request(served, call.changed(top_logprobs=0))
        if settings.top_logprobs:
            body["logprobs"] = True
            if not call.is_conversation and settings.temperature == 0 and not settings.logit_bias:
                body["top_logprobs"] = min(settings.top_logprobs, _MOST_TOP_LOGPROBS)
        return path, body

    def in_openai_shape(self, document: Mapping[str, Any]) -> Mapping[str, Any]:
        try:
            [choice] = document["choices"]
            steps = [_greedy_step(step["top_logprobs"]) for step in within(choice, "logprobs", "content")]
        except (LookupError, TypeError, ValueError):
            return document  # it lists no likeliest tokens, or else the schema will say what is wrong with them
        return {**document, "choices": [{**choice, "logprobs": {"content": steps}}]}


def _greedy_step(listed: list[dict[str, Any]]) -> dict[str, Any]:
    """The step that takes the best of these tokens, which come in no order. Of equals, MLX takes the lowest id."""
    best_first = sorted(listed, key=lambda token: (-token["logprob"], token["id"]))
    top = [{"token": _text_of(token["token"] or ""), "logprob": token["logprob"]} for token in best_first]
    return {**top[0], "top_logprobs": top}


def _text_of(spelling: str) -> str:
    """The text of a token that is spelled as in its vocabulary, which is SentencePiece's or one of bytes."""
    if _SPACE in spelling:
        return spelling.replace(_SPACE, " ")
    if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", spelling):
        return bytes.fromhex(byte[1]).decode(errors="replace")
    if not _BYTES.keys() >= set(spelling):
        return spelling
    return bytes(_BYTES[character] for character in spelling).decode(errors="replace")
