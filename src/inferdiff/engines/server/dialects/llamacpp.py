"""llama.cpp's llama-server."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any
from urllib.parse import quote

from inferdiff.core.calls import Chat
from inferdiff.core.sampler import CUTS
from inferdiff.core.server_traits import OPENAI_SETTINGS, TEMPERATURE_LAST, ServerTraits
from inferdiff.engines.server.client import MODELS, Client
from inferdiff.engines.server.dialects.openai import COMPLETIONS, Body, Dialect, Shown
from inferdiff.engines.server.failures import Workaround
from inferdiff.engines.server.served import Served, count, within

LISTED = {"logit_bias": {"40": 1000}}
"""Forces a token that is no part of a character in the usual vocabularies, so that its step is listed."""
_INVALID_UTF8 = Workaround(
    "invalid-utf8",
    re.compile("(?s)Failed to parse input.*\ufffd"),
    "This build of llama-server answers 500 whenever the model writes bytes that are no UTF-8 character, because its "
    "chat parser also reads plain completions. The other checks go on with that parser switched off.",
    COMPLETIONS,
    {"chat_parser": json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})},  # it reads nothing
)


class LlamaServer(Dialect):
    kind, owner = "llama-server", "llamacpp"
    traits = ServerTraits(
        runs_ggml=True,
        sampler_settings=(*OPENAI_SETTINGS, "top_k", "min_p", "repetition_penalty"),
        sampler_rules=(TEMPERATURE_LAST,),
        has_known_reply_fields=True,
        lists_usage_and_end_token=True,
        lists_top_ids=True,
        skips_partial_characters=True,
        reports_busy_time=True,
        adapter_cache_advice="Some builds of llama-server do so, unless they are started with --cache-ram 0.",
    )
    workarounds = (_INVALID_UTF8,)
    first_request = LISTED
    setting_names = {"repetition_penalty": "repeat_penalty"}

    def described(self, client: Client, served: Served, card: Mapping[str, Any]) -> Served:
        said = client.optional(f"/props?model={quote(served.model, safe='')}")
        if "meta" not in card:  # a router describes a model only once a request has loaded it
            listed = client.optional(MODELS).get("data")
            cards = listed if isinstance(listed, list) else ()
            card = next((each for each in cards if within(each, "id") == served.model), card)
        size, weights, vocabulary, hidden, trained = (
            count(within(card, "meta", name)) for name in ("size", "n_params", "n_vocab", "n_embd", "n_ctx_train")
        )
        slot = count(within(said, "default_generation_settings", "n_ctx"))
        bits = 8 * size / weights if size and weights else None
        own = ((name, within(said, "default_generation_settings", "params", name)) for name in CUTS)
        return replace(
            served,
            defaults=tuple((name, round(value, 4)) for name, value in own if type(value) in (int, float)),
            release=served.release or client.shown(said.get("build_info") or ""),
            context=slot - 2 if slot else trained,  # it stops before the slot is full
            vocabulary=vocabulary,
            hidden=hidden,
            bits=bits,
            slots=count(said.get("total_slots")),
            dtype="float32" if bits and round(bits) == 32 else None,
        )

    def _plainly(self, served: Served) -> Body:
        """Its ignore_eos forbids the end tokens, which is no longer greedy."""
        plain = {"samplers": ["temperature"], "mirostat": 0, "dynatemp_range": 0, "ignore_eos": False}
        return plain | {"cache_prompt": False} | self.with_lora(served, "")

    def cold(self, *, ends: bool) -> Body:
        return {}

    def sharing(self, salt: str) -> Body:
        return {"cache_prompt": True}

    def in_a_row(self, salt: str, *, first: bool) -> Body:
        return {"id_slot": 0, "cache_prompt": not first}  # left to itself, it takes another slot for a short prefix

    def with_lora(self, served: Served, name: str) -> Body:
        """Unless told otherwise, it applies all that it has loaded."""
        scales = [{"id": at, "scale": float(each == name)} for at, each in enumerate(served.loras)]
        return {"lora": scales} if scales else {}

    def lora_names(self, client: Client, cards: Mapping[str, Any], model: str) -> tuple[str, ...]:
        listed = client.optional_value(f"/lora-adapters?model={quote(model, safe='')}")
        paths = (within(each, "path") for each in listed) if isinstance(listed, list) else ()
        return tuple(client.shown(PurePath(str(path)).stem) for path in paths)

    def request(self, served: Served, call: Chat) -> tuple[str, Body]:
        path, body = super().request(served, call)
        return path, body | self.with_lora(served, "")

    def rendering(self, served: Served, body: Body) -> Shown:
        return Shown("/apply-template", body, ("prompt",))

    def tokenizing(self, served: Served, text: str) -> Shown:
        return Shown("/tokenize", {"model": served.model, **self.to_tokenize(text)}, ("tokens",))

    def to_tokenize(self, text: str) -> Body:
        return {"content": text, "add_special": True}
