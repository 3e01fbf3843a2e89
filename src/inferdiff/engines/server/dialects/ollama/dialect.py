"""Ollama. It takes only text, and only its own API takes a raw prompt or settings beyond OpenAI's."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from inferdiff.core.calls import Chat
from inferdiff.core.options import DTYPES
from inferdiff.core.sampler import Rules
from inferdiff.core.server_traits import OPENAI_SETTINGS, TEMPERATURE_LAST, ServerTraits
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.dialects.ollama.modelfile import PENALTY_NAMES, ModelfileAdviser
from inferdiff.engines.server.dialects.openai import Body, Dialect, Shown
from inferdiff.engines.server.served import Served, count, within

_FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
"""The coarsest first."""
_MLX_FORMATS = ("int4", "nvfp4", "mxfp4", "int8", "mxfp8")


class Ollama(Dialect, ModelfileAdviser):
    kind, engine = "Ollama", "ollama"
    traits = ServerTraits(
        takes_token_ids=False,
        takes_several_choices=False,
        runs_ggml=True,
        sampler_settings=("temperature", "top_k", "top_p", "min_p", *PENALTY_NAMES),
        # The sampler of llama.cpp, which runs all GGUF files from 0.30 on, and that of its own engines.
        sampler_rules=(TEMPERATURE_LAST, replace(TEMPERATURE_LAST, order=Rules().order)),
        max_repeats=30,
        has_known_reply_fields=True,
        # A stream that its client closes can block its slot for good, and with it a server that others use.
        survives_hanging_up=False,
    )
    setting_names = PENALTY_NAMES

    def is_spoken(self, client: Client, card: Mapping[str, Any]) -> bool:
        return ":" in card["id"] and "version" in client.optional("/api/version")

    def described(self, client: Client, served: Served, card: Mapping[str, Any]) -> Served:
        shown = client.optional("/api/show", {"model": served.model})
        facts = {str(name).partition(".")[2]: value for name, value in dict(shown.get("model_info") or {}).items()}
        loaded = (each for each in client.optional("/api/ps").get("models") or () if isinstance(each, dict))
        context = next((count(each.get("context_length")) for each in loaded if each.get("name") == served.model), None)
        bits, stored = _bits(shown.get("tensors") or ()), str(within(shown, "details", "quantization_level"))
        types = {str(within(each, "type")) for each in shown.get("tensors") or ()} or {stored}
        floats = next((dtype for name, dtype in _FLOATS.items() if name in types), None)
        served = replace(
            served,
            release=client.shown(client.optional("/api/version").get("version", "")),
            context=context and context - 1,
            vocabulary=count(facts.get("vocab_size")),
            hidden=count(facts.get("embedding_length")),
            bits=bits,
            dtype=floats if types <= _FLOATS.keys() else None,
        )
        if within(shown, "details", "format") == "safetensors":
            stored = stored.lower()  # it lists no tensors, and names the coarsest weights or the checkpoint's dtype
            dtype = stored if stored in DTYPES else None
            quantization = stored if stored in _MLX_FORMATS else None
            return replace(served, kind=OllamaOnMlx.kind, quantization=quantization, dtype=dtype)
        return served

    def request(self, served: Served, call: Chat) -> tuple[str, Body]:
        if call.is_conversation and call.settings.sampling.keys() <= set(OPENAI_SETTINGS):
            return super().request(served, call)
        fields = call.openai_fields()
        options = self._named(call) | {name: fields[name] for name in ("seed", "stop") if name in fields}
        body = {"model": served.model, "stream": call.settings.stream, "truncate": False}
        body |= {
            "logprobs": True,
            "top_logprobs": call.settings.top_logprobs,
            "options": options | {"num_predict": call.settings.max_tokens},
        }
        if call.is_conversation:
            return "/api/chat", body | {"messages": call.prompt.plain()["messages"]}
        return "/api/generate", body | {"prompt": call.prompt.plain(), "raw": True}

    def in_openai_shape(self, part: Mapping[str, Any]) -> Mapping[str, Any]:
        if "done" not in part:
            return part
        content = within(part, "message", "content") or part.get("response")
        said = {"content": content, "reasoning": within(part, "message", "thinking") or part.get("thinking")}
        choice = {
            "delta": said,
            "finish_reason": part.get("done_reason"),
            "logprobs": {"content": part.get("logprobs")},
        }
        usage = {"prompt_tokens": part.get("prompt_eval_count"), "completion_tokens": part.get("eval_count")}
        return {"choices": [choice], "usage": usage if part["done"] else None}

    def rendering(self, served: Served, body: Body) -> Shown:
        """A release without this field would answer the request, so it is asked for one token."""
        asked: Body = {name: body[name] for name in ("model", "messages", "tools") if name in body}
        asked |= {"_debug_render_only": True, "max_tokens": 1}
        return Shown("/v1/chat/completions", asked, ("_debug_info", "rendered_template"))


class OllamaOnMlx(Ollama):
    """A model that Ollama keeps as safetensors, as its source describes it. It has never run with inferdiff."""

    kind = "Ollama on MLX"
    traits = replace(Ollama.traits, runs_ggml=False, has_known_reply_fields=False)


def _bits(tensors: Any) -> float | None:
    import gguf

    with contextlib.suppress(LookupError, TypeError, ZeroDivisionError, OverflowError):
        blocks = [gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[each["type"]]] for each in tensors]
        sizes = [math.prod(map(float, each["shape"])) for each in tensors]
        return float(
            sum(8 * size * block[1] / block[0] for size, block in zip(sizes, blocks, strict=True)) / sum(sizes)
        )
    return None
