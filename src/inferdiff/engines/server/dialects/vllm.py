"""vLLM's server."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from inferdiff.core.server_traits import MIN_P_FIRST, OPENAI_SETTINGS, ServerTraits
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.dialects.openai import Dialect
from inferdiff.engines.server.served import Served


class Vllm(Dialect):
    kind, owner, engine = "vLLM", "vllm", "vllm"
    traits = ServerTraits(
        scores_prompts=True,
        sampler_settings=(*OPENAI_SETTINGS, "top_k", "min_p", "repetition_penalty"),
        sampler_rules=(MIN_P_FIRST,),
        has_known_reply_fields=True,
        lists_usage_and_end_token=True,
        lists_top_ids=True,
        caches_short_prefixes=False,
        cache_report_flag="--enable-prompt-tokens-details",
    )
    evidence = dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids", "return_prompt_text"), True)

    def described(self, client: Client, served: Served, card: Mapping[str, Any]) -> Served:
        release = client.shown(client.optional("/version").get("version", ""))
        return replace(super().described(client, served, card), release=release)

    def truncates(self, dtype: str) -> bool:
        """Its kernels for a CPU without AVX-512 BF16 cut off the low bits. A server does not say where it runs."""
        return dtype == "bfloat16"


class VllmInRust(Vllm):
    """Its Rust front end, as its source describes it. It has never run with inferdiff."""

    kind, owner = "vLLM's Rust front end", "vllm-frontend-rs"
    evidence = dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids"), True)
    traits = replace(Vllm.traits, takes_several_choices=False, has_known_reply_fields=False)
