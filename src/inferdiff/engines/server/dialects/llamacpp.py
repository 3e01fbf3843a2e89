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
from inferdiff.core.probe import Probe
from inferdiff.core.sampler import CUTS
from inferdiff.core.server_traits import OPENAI_SETTINGS, TEMPERATURE_LAST, ServerTraits
from inferdiff.core.serving import SHIFT
from inferdiff.engines.server.client import MODELS, Client
from inferdiff.engines.server.dialects.base import COMPLETIONS, Body, Card, Dialect
from inferdiff.engines.server.dialects.mixins import ShowsPromptIds, ShowsRenderedPrompt, TakesAdapters, TakesTokenIds
from inferdiff.engines.server.failures import Workaround
from inferdiff.engines.server.served import Served, count, find_object, within

FORCE_A_LISTED_TOKEN = {"logit_bias": {"40": 1000}}
"""Forces a token that is no part of a character in the usual vocabularies, so that its step is listed."""
_INVALID_UTF8 = Workaround(
    "invalid-utf8",
    re.compile("(?s)Failed to parse input.*\ufffd"),
    "This build of llama-server answers 500 whenever the model writes bytes that are no UTF-8 character, because its "
    "chat parser also reads plain completions. The other checks go on with that parser switched off.",
    COMPLETIONS,
    {"chat_parser": json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})},  # it reads nothing
)


class LlamaServer(Dialect, TakesTokenIds, TakesAdapters, ShowsRenderedPrompt, ShowsPromptIds):
    kind = "llama-server"
    owner = "llamacpp"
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
    first_request_fields = FORCE_A_LISTED_TOKEN
    setting_names = {"repetition_penalty": "repeat_penalty"}

    def describe(self, client: Client, served: Served, card: Card) -> Served:
        props = _props(client, served)
        if "meta" not in card:  # a router describes a model only once a request has loaded it
            card = find_object(client.optional_object(MODELS).get("data"), "id", served.model)
        meta = card.get("meta")
        size = count(within(meta, "size"))
        parameters = count(within(meta, "n_params"))
        bits = 8 * size / parameters if size and parameters else None
        slot_size = count(within(props, "default_generation_settings", "n_ctx"))
        return replace(
            served,
            defaults=_default_sampling(props),
            release=served.release or client.sanitize(props.get("build_info") or ""),
            # It stops before the slot is full.
            context=slot_size - 2 if slot_size else count(within(meta, "n_ctx_train")),
            vocabulary=count(within(meta, "n_vocab")),
            hidden=count(within(meta, "n_embd")),
            bits=bits,
            size=size,
            slots=count(props.get("total_slots")),
            dtype="float32" if bits and round(bits) == 32 else None,
        )

    def start_mark(self, client: Client, served: Served) -> str | None:
        """Each process draws its own marker for images. Older builds have a fixed one, as under LLAMA_MEDIA_MARKER."""
        marker = str(_props(client, served).get("media_marker"))
        return marker if re.fullmatch(r"<__media_\w{32}__>", marker) else None

    def request(self, served: Served, call: Chat) -> tuple[str, Body]:
        path, body = super().request(served, call)
        return path, body | self._without_adapters(served)

    def greedy_request(self, served: Served, prompt: list[int], new_tokens: int) -> Body:
        """Left to itself, --context-shift drops half of a full context, after which no scores are known to be right."""
        body = super().greedy_request(served, prompt, new_tokens)
        outgrows_the_context = served.context and len(prompt) <= served.context < len(prompt) + new_tokens
        return body | {"n_keep": SHIFT, "n_discard": SHIFT} if outgrows_the_context else body

    def own_greedy_fields(self, served: Served) -> Body:
        """Its ignore_eos stays off: it forbids the end tokens, which is not greedy.

        The flag --ignore-eos does so by a default bias, which only a request's own biases replace.
        """
        sampling = {"samplers": ["temperature"], "mirostat": 0, "dynatemp_range": 0, "ignore_eos": False}
        return sampling | {"logit_bias": {}, "cache_prompt": False} | self._without_adapters(served)

    def cold_fields(self, *, stops_at_end_token: bool) -> Body:
        return {}

    def shared_cache_fields(self, salt: str) -> Body:
        return {"cache_prompt": True}

    def in_a_row_fields(self, salt: str, *, first: bool) -> Body:
        return {"id_slot": 0, "cache_prompt": not first}  # left to itself, it takes another slot for a short prefix

    def forcing_fields(self, token: int) -> Body:
        return {"logit_bias": {str(token): 1000}}

    def adapter_names(self, client: Client, cards: Mapping[str, Card], model: str) -> tuple[str, ...]:
        adapters = client.optional_json(f"/lora-adapters?model={quote(model, safe='')}")
        if not isinstance(adapters, list):
            return ()
        paths = [PurePath(str(within(adapter, "path"))) for adapter in adapters]
        return tuple(client.sanitize(path.stem) for path in paths)

    def adapter_fields(self, served: Served, name: str) -> Body:
        scales = [{"id": index, "scale": float(loaded == name)} for index, loaded in enumerate(served.loras)]
        return {"lora": scales} if scales else {}

    def _without_adapters(self, served: Served) -> Body:
        """The fields that switch all adapters off. Without them, it applies all that it has loaded."""
        return self.adapter_fields(served, "")

    def rendering(self, served: Served, body: Body) -> Probe:
        return Probe("/apply-template", body, keys=("prompt",))

    def tokenizing(self, served: Served, text: str) -> Probe:
        return Probe("/tokenize", {"model": served.model, **self.tokenize_fields(text)}, keys=("tokens",))

    def tokenize_fields(self, text: str) -> Body:
        return {"content": text, "add_special": True}


def _props(client: Client, served: Served) -> dict[str, Any]:
    return client.optional_object(f"/props?model={quote(served.model, safe='')}")


def _default_sampling(props: Mapping[str, Any]) -> tuple[tuple[str, float], ...]:
    """The sampling settings that a request gets which names none."""
    defaults = []
    for name in CUTS:
        value = within(props, "default_generation_settings", "params", name)
        if type(value) in (int, float):
            defaults.append((name, round(value, 4)))
    return tuple(defaults)
