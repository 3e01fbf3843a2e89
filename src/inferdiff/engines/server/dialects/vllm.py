"""vLLM's server."""

from __future__ import annotations

import re
from dataclasses import replace

from inferdiff.core.server_traits import MIN_P_FIRST, OPENAI_SETTINGS, ServerTraits
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.dialects.base import Card, Dialect
from inferdiff.engines.server.dialects.mixins import TakesAdapters, TakesTokenIds
from inferdiff.engines.server.served import Served


class Vllm(Dialect, TakesTokenIds, TakesAdapters):
    kind = "vLLM"
    owner = "vllm"
    engine = "vllm"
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
    evidence_fields = dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids", "return_prompt_text"), True)

    def describe(self, client: Client, served: Served, card: Card) -> Served:
        release = client.sanitize(client.optional_object("/version").get("version", ""))
        return replace(super().describe(client, served, card), release=release)

    def start_mark(self, client: Client, served: Served) -> str | None:
        """With several API servers, its metrics lack this one."""
        reply = client.optional_reply("/metrics")
        started = reply and re.search(rb"(?m)^process_start_time_seconds ([\d.e+]+)", reply.body)
        return started[1].decode() if started else None

    def truncates(self, dtype: str) -> bool:
        """Its kernels for a CPU without AVX-512 BF16 cut off the low bits. A server does not say where it runs."""
        return dtype == "bfloat16"


class VllmInRust(Vllm):
    """vLLM's Rust front end, as its source describes it. It has never run with inferdiff."""

    kind = "vLLM's Rust front end"
    owner = "vllm-frontend-rs"
    evidence_fields = dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids"), True)
    traits = replace(Vllm.traits, takes_several_choices=False, has_known_reply_fields=False)
