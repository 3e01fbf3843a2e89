"""Ollama. It takes only text, and only its own API takes a raw prompt or settings beyond OpenAI's."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from inferdiff.core.calls import Chat
from inferdiff.core.options import DTYPES
from inferdiff.core.probe import Probe
from inferdiff.core.sampler import Rules
from inferdiff.core.server_traits import OPENAI_SETTINGS, TEMPERATURE_LAST, ServerTraits
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.dialects.base import CHAT, Body, Card, Dialect
from inferdiff.engines.server.dialects.mixins import ShowsRenderedPrompt
from inferdiff.engines.server.dialects.ollama.modelfile import PENALTY_NAMES, ModelfileAdviser
from inferdiff.engines.server.served import Served, count, find_object, within

_FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
"""The float types of a GGUF file, the coarsest first."""
_MLX_FORMATS = ("int4", "nvfp4", "mxfp4", "int8", "mxfp8")


class Ollama(Dialect, ShowsRenderedPrompt, ModelfileAdviser):
    kind = "Ollama"
    engine = "ollama"
    traits = ServerTraits(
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

    def recognises(self, client: Client, card: Card) -> bool:
        return ":" in card["id"] and "version" in client.optional_object("/api/version")

    def describe(self, client: Client, served: Served, card: Card) -> Served:
        shown = client.optional_object("/api/show", {"model": served.model})
        # Each name starts with the architecture, as in "llama.vocab_size".
        sizes = {str(name).partition(".")[2]: value for name, value in dict(shown.get("model_info") or {}).items()}
        loaded = find_object(client.optional_object("/api/ps").get("models"), "name", served.model)
        stored = find_object(client.optional_object("/api/tags").get("models"), "name", served.model)
        context = count(loaded.get("context_length"))
        tensors = shown.get("tensors") or ()
        level = str(within(shown, "details", "quantization_level"))
        tensor_types = {str(within(tensor, "type")) for tensor in tensors} or {level}
        served = replace(
            served,
            release=client.sanitize(client.optional_object("/api/version").get("version", "")),
            context=context and context - 1,
            vocabulary=count(sizes.get("vocab_size")),
            hidden=count(sizes.get("embedding_length")),
            bits=_bits_per_weight(tensors),
            size=count(stored.get("size")),
            dtype=_coarsest_float(tensor_types),
        )
        if within(shown, "details", "format") == "safetensors":
            level = level.lower()  # it lists no tensors, and names the coarsest weights or the checkpoint's dtype
            dtype = level if level in DTYPES else None
            quantization = level if level in _MLX_FORMATS else None
            return replace(served, kind=OllamaOnMlx.kind, quantization=quantization, dtype=dtype)
        return served

    def request(self, served: Served, call: Chat) -> tuple[str, Body]:
        """A request in OpenAI's API where that can hold the call, and else in Ollama's own."""
        if call.is_conversation and call.settings.sampling.keys() <= set(OPENAI_SETTINGS):
            return super().request(served, call)
        fields = call.openai_fields()
        options = self.sampling_fields(call) | {name: fields[name] for name in ("seed", "stop") if name in fields}
        body = {
            "model": served.model,
            "stream": call.settings.stream,
            "truncate": False,
            "logprobs": True,
            "top_logprobs": call.settings.top_logprobs,
            "options": options | {"num_predict": call.settings.max_tokens},
        }
        if call.is_conversation:
            return "/api/chat", body | {"messages": call.prompt.plain()["messages"]}
        return "/api/generate", body | {"prompt": call.prompt.plain(), "raw": True}

    def in_openai_shape(self, document: Mapping[str, Any]) -> Mapping[str, Any]:
        if "done" not in document:  # it comes from the endpoints of OpenAI's API
            return document
        delta = {
            "content": within(document, "message", "content") or document.get("response"),
            "reasoning": within(document, "message", "thinking") or document.get("thinking"),
        }
        choice = {
            "delta": delta,
            "finish_reason": document.get("done_reason"),
            "logprobs": {"content": document.get("logprobs") or None},
        }
        usage = {"prompt_tokens": document.get("prompt_eval_count"), "completion_tokens": document.get("eval_count")}
        return {"choices": [choice], "usage": usage if document["done"] else None}

    def rendering(self, served: Served, body: Body) -> Probe:
        """A release without ``_debug_render_only`` would answer the request, so it is asked for one token."""
        request: Body = {name: body[name] for name in ("model", "messages", "tools") if name in body}
        request |= {"_debug_render_only": True, "max_tokens": 1}
        return Probe(CHAT, request, keys=("_debug_info", "rendered_template"))


class OllamaOnMlx(Ollama):
    """A model that Ollama keeps as safetensors, as its source describes it. It has never run with inferdiff."""

    kind = "Ollama on MLX"
    traits = replace(Ollama.traits, runs_ggml=False, has_known_reply_fields=False)


def _coarsest_float(tensor_types: set[str]) -> str | None:
    """The dtype of a file with tensors of these types, or ``None`` if any of them is quantized."""
    if not tensor_types <= _FLOATS.keys():
        return None
    return next(dtype for name, dtype in _FLOATS.items() if name in tensor_types)


def _bits_per_weight(tensors: Any) -> float | None:
    """The average over the tensors that /api/show lists, or ``None`` if that list has another shape."""
    import gguf

    bits = 0.0
    weights = 0.0
    with contextlib.suppress(LookupError, TypeError, ZeroDivisionError, OverflowError):
        for tensor in tensors:
            weights_in_a_block, bytes_in_a_block = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[tensor["type"]]]
            size = math.prod(map(float, tensor["shape"]))
            bits += 8 * size * bytes_in_a_block / weights_in_a_block
            weights += size
        return bits / weights
    return None
