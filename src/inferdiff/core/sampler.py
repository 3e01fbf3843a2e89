"""How the next token is picked from the logits: what a request asks for, and where engines rightly differ."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from inferdiff.core.settings import Settings
from inferdiff.core.trace import Floats, Tokens

CUTS = ("temperature", "top_k", "top_p", "min_p")
"""The settings that act only when tokens are sampled."""
PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")


@dataclass(frozen=True)
class Sampler(Settings):
    """How logits become a choice. The defaults change nothing, and a temperature of 0 is greedy decoding."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    no_repeat_ngram_size: int = 0
    min_new_tokens: int = 0
    bad_words_ids: tuple[Tokens, ...] = ()
    suppress_tokens: Tokens = ()
    begin_suppress_tokens: Tokens = ()
    forced_bos_token_id: int | None = None
    forced_eos_token_id: Tokens = ()

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.chosen().items()) or "plain sampling"


@dataclass(frozen=True)
class StopStrings:
    """Generation ends with the token that completes one of these strings."""

    strings: tuple[str, ...]
    tokenizer: Path
    """The folder of the tokenizer with which the engine looks for them."""


@dataclass(frozen=True)
class Rules:
    """What an engine documents about its sampler. Bias and penalties always come first."""

    order: tuple[str, ...] = CUTS
    window: int | None = None
    """How many of the last tokens the penalties count."""
    counts_prompt: bool = False
    """Whether the presence and frequency penalties count the prompt, as the repetition penalty usually does."""
    repetition_counts_prompt: bool = True


@dataclass(frozen=True, eq=False)
class Drawn:
    """One sequence, with the scores that each of its tokens was picked from."""

    prompt: Tokens
    """What the sampler sees before the output. In an encoder-decoder that is only the start token."""
    tokens: Tokens
    logits: Floats
    """The scores before any setting has changed them, with one row for each token."""
    slack: Floats | float = 0.0
    """How far each logit may be from the engine's own. The reference fills in those that a server does not list."""
    shift: float = 0.0
    """How far all logits of a row may be off together, which matters only to the repetition penalty."""
    noise: float = 0.0
    """The usual error of a logit that is not the engine's own."""
    hidden: Tokens = ()
    """The tokens at which this record would have ended, since the engine's reply cannot name them."""
    processed: Floats | None = None
    """The scores after all settings, if the engine shows them."""
    end_tokens: Tokens = ()
    padding: int | None = None
    longest: int = 0
    """How many new tokens were asked for."""
    path: str = ""
