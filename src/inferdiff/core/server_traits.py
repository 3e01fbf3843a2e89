"""The plain facts about a kind of server. Checks read these, and never ask which kind it is."""

from __future__ import annotations

from dataclasses import dataclass

from inferdiff.core.sampler import Rules

OPENAI_SETTINGS = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias")
"""The settings of a ``Sampler`` that OpenAI's API has."""
MIN_P_FIRST = Rules(("temperature", "min_p", "top_k", "top_p"))
TEMPERATURE_LAST = Rules(("top_k", "top_p", "min_p", "temperature"), window=64, counts_prompt=True)


@dataclass(frozen=True)
class ServerTraits:
    """What a kind of server is known to do. The defaults assume nothing but OpenAI's API."""

    takes_several_choices: bool = True
    """Whether a request may ask for several completions, with ``n``."""
    scores_prompts: bool = False
    """Whether one request gives the log-probabilities at each position of a prompt."""
    runs_ggml: bool = False
    """Whether it computes with ggml's kernels, which round in their own way."""

    sampler_settings: tuple[str, ...] = OPENAI_SETTINGS
    """The settings of a ``Sampler`` that it takes."""
    sampler_rules: tuple[Rules, ...] = (Rules(), MIN_P_FIRST, TEMPERATURE_LAST)
    """Its sampler follows one of these."""
    max_repeats: int | None = None
    """After so many tokens of one text, it gives a reply up without a finish reason."""

    has_known_reply_fields: bool = False
    """Whether we know which fields its replies have, so that a missing one is a fault."""
    has_raw_logprobs: bool = True
    """Whether its log-probabilities are those before the sampler, at any temperature."""
    lists_usage_and_end_token: bool = False
    """Whether each completion on token ids is known to have a usage, and to list its end token."""
    lists_top_ids: bool = False
    """Whether it is known to list the likeliest tokens by their ids."""
    skips_partial_characters: bool = False
    """Whether its log-probabilities leave out each token that ends within a character."""
    decodes_tokens_alone: bool = False
    """Whether it names a token by decoding that token alone, which can cost the token its first space."""
    reports_busy_time: bool = False
    """Whether a reply that is not streamed tells for how long the server worked on it."""

    caches_short_prefixes: bool = True
    """Whether it caches a prefix of a few tokens."""
    cache_report_flag: str = ""
    """The flag of its command line with which it reports cached tokens."""
    adapter_cache_advice: str = ""
    """A sentence on how to keep the cached tokens of a LoRA adapter from other requests."""
    survives_hanging_up: bool = True
    """Whether a client may close a stream early without harm to the server."""
    survives_a_cached_prompt: bool = True
    """Whether a prompt may be an earlier prompt with its whole output, so that nothing of it is left to compute."""
