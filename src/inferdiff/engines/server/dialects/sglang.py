"""SGLang's server, as its source describes it. It needs CUDA, and has never run with inferdiff."""

from __future__ import annotations

import re
from dataclasses import replace

from inferdiff.core.calls import Chat
from inferdiff.core.options import DTYPE_NAMES
from inferdiff.core.sampler import Rules
from inferdiff.core.server_traits import OPENAI_SETTINGS, ServerTraits
from inferdiff.engines.server.client import Client
from inferdiff.engines.server.dialects.base import Body, Card, Dialect
from inferdiff.engines.server.dialects.mixins import MayIgnoreSeeds, TakesAdapters, TakesTokenIds
from inferdiff.engines.server.served import Served, with_cache_format


class Sglang(Dialect, TakesTokenIds, TakesAdapters, MayIgnoreSeeds):
    kind = "SGLang"
    owner = "sglang"
    traits = ServerTraits(
        sampler_settings=(*OPENAI_SETTINGS, "top_k", "min_p", "repetition_penalty"),
        sampler_rules=(Rules(repetition_counts_prompt=False),),
        has_known_reply_fields=True,
        has_raw_logprobs=False,
        lists_usage_and_end_token=True,
        decodes_tokens_alone=True,
        cache_report_flag="--enable-cache-report",
    )

    def describe(self, client: Client, served: Served, card: Card) -> Served:
        info = client.optional_object("/server_info")
        quantization = client.sanitize(info.get("quantization") or "")
        served = replace(
            super().describe(client, served, card),
            release=client.sanitize(info.get("version", "")),
            dtype=DTYPE_NAMES.get(str(info.get("dtype"))),
            quantization=None if quantization in ("", "unquant") else quantization,
        )
        return with_cache_format(served, client.sanitize(info.get("kv_cache_dtype") or ""))

    def adapter_fields(self, served: Served, name: str) -> Body:
        """The adapter follows its base model. A request that names it alone gets the base model, without an error."""
        return {"model": f"{served.model}:{name}"}

    def why_seeds_are_ignored(self, client: Client, served: Served) -> str | None:
        info = client.optional_object("/server_info")
        takes_seeds = re.match(r"[1-9]", served.release) and not info.get("speculative_algorithm")
        if takes_seeds or info.get("enable_deterministic_inference"):
            return None
        return (
            "before 1.0, and under speculative decoding, SGLang takes a seed only with --enable-deterministic-inference"
        )

    def sampling_fields(self, call: Chat) -> Body:
        fields = super().sampling_fields(call)
        if fields.get("top_k") == 0:
            fields["top_k"] = -1  # its value for no limit
        return fields
