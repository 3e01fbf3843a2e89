"""SGLang's server, as its source describes it. It needs CUDA, and has never run with inferdiff."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from inferdiff.core.calls import Chat
from inferdiff.core.options import DTYPES
from inferdiff.core.sampler import Rules
from inferdiff.core.server_traits import OPENAI_SETTINGS, ServerTraits
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.dialects.openai import Body, Dialect
from inferdiff.engines.server.served import Served, with_cache_format

_DTYPES = {"half": "float16", "float": "float32"} | {name: name for name in DTYPES}


class Sglang(Dialect):
    kind, owner = "SGLang", "sglang"
    traits = ServerTraits(
        sampler_settings=(*OPENAI_SETTINGS, "top_k", "min_p", "repetition_penalty"),
        sampler_rules=(Rules(repetition_counts_prompt=False),),
        has_known_reply_fields=True,
        has_raw_logprobs=False,
        lists_usage_and_end_token=True,
        decodes_tokens_alone=True,
        cache_report_flag="--enable-cache-report",
    )

    def described(self, client: Client, served: Served, card: Mapping[str, Any]) -> Served:
        said = client.optional("/server_info")
        quantization = client.shown(said.get("quantization") or "")
        served = replace(
            super().described(client, served, card),
            release=client.shown(said.get("version", "")),
            dtype=_DTYPES.get(str(said.get("dtype"))),
            quantization=None if quantization in ("", "unquant") else quantization,
        )
        return with_cache_format(served, client.shown(said.get("kv_cache_dtype") or ""))

    def with_lora(self, served: Served, name: str) -> Body:
        """It answers a request that names the adapter alone from the base, without an error."""
        return {"model": f"{served.model}:{name}"}

    def ignores_seeds(self, client: Client, served: Served) -> str | None:
        said = client.optional("/server_info")
        takes_seeds = re.match(r"[1-9]", served.release) and not said.get("speculative_algorithm")
        if takes_seeds or said.get("enable_deterministic_inference"):
            return None
        return (
            "before 1.0, and under speculative decoding, SGLang takes a seed only with --enable-deterministic-inference"
        )

    def _named(self, call: Chat) -> Body:
        named = super()._named(call)
        return named | {"top_k": -1} if named.get("top_k") == 0 else named
