"""What passes between an engine and the judge: settings, traces and the reference's rescoring."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from inferdiff.core.settings import Settings

if TYPE_CHECKING:  # `--help` imports this module, and must not wait for numpy
    import numpy as np
    from numpy.typing import NDArray

Tokens = tuple[int, ...]
Floats: TypeAlias = "NDArray[np.floating[Any]]"
Ints: TypeAlias = "NDArray[np.integer[Any]]"
UNSEEN = -1
"""In a route, where the engine made no choice that matters. The reference makes its own there."""

INTEGERS: dict[str, tuple[int, int | Literal["row", "tensor", "fixed"]]] = {
    "int8": (127, 32),
    "int8/256": (127, 256),
    "int8/row": (127, "row"),
    "int8/tensor": (127, "tensor"),
    "int4/row": (7, "row"),
    "int16/fixed": (1000, "fixed"),
    "int4": (7, 32),
}
"""Symmetric integer formats: the largest integer, and how many values share a scale.

A ``fixed`` format counts in steps of one over that integer. Clipping at the end of its range is no rounding.
"""

SCALED_FLOATS: dict[str, tuple[int, int | Literal["row"]]] = {
    "float8/row": (3, "row"),
    "float4/16": (1, 16),
    "float4/32": (1, 32),
}
"""Small floating-point formats: the bits of the mantissa, and how many values share a scale."""
FLOAT_RANGES = {3: (2.0**-6, 448.0), 1: (1.0, 6.0)}
"""The smallest normal number and the largest number of e4m3 and of e2m1, by the bits of the mantissa."""


@dataclass(frozen=True)
class Precision:
    """The number formats of the path that ran. The noise floor emulates them."""

    weights: str
    """The dtype that the model runs in. Weights that are stored in less are rounded in the reference too."""
    activations: str
    """What the inputs of matrix products are rounded to: a dtype, or one of ``INTEGERS`` or ``SCALED_FLOATS``."""
    cache: str
    """What keys and values are stored in. ``float8`` is e4m3, with one scale for each tensor, set by the prompt."""
    accumulation: str = "float32"
    queries: str = "float32"
    """What queries are rounded to before they meet the keys."""
    attention_weights: str = "float32"
    """What the weights are rounded to before they meet the values."""
    attention_sum: str = "float32"
    """What holds the running sum of the weighted values."""
    gelu: str = "float32"
    """What the input and output of GELU are rounded to, as when it is a lookup table."""
    matrices: str = "float32"
    """What an engine rounds the weights of its layers to, with scales that it does not show."""

    @classmethod
    def plain(cls, dtype: str) -> Precision:
        return cls(dtype, dtype, dtype)


@dataclass(frozen=True)
class Decoding(Settings):
    """The settings that all ways of decoding share."""

    new_tokens: int = field(metadata={"least": 1})
    end_tokens: Tokens = field(default=(), metadata={"label": "an end token"})
    prefix: Tokens = ()
    """Output tokens that are given, not generated. They follow the prompt, or start the decoder."""
    attention: str | None = None
    """A kernel that must run. ``None`` leaves the choice to the engine."""
    cache: str | None = field(default=None, metadata={"label": "the {} cache"})


@dataclass(frozen=True)
class Greedy(Decoding):
    """Greedy decoding, and the ways of running it that must not change its scores."""

    chunk: int | None = field(default=None, metadata={"label": "prefill in chunks", "path": True})
    """Prefill the prompt this many tokens at a time."""
    micro_chunk: int | None = field(default=None, metadata={"label": "micro-batches", "builds_on": "chunk"})
    """Have the engine split each chunk again, into micro-batches of this size."""
    draft: Literal["assistant", "lookup"] | None = field(
        default=None, metadata={"label": "drafts", "builds_on": "prefix", "path": True}
    )
    draft_tokens: int = field(default=0, metadata={"builds_on": "draft", "kept": True})
    compiled: bool = field(
        default=False, metadata={"label": "compiled decoding steps", "builds_on": "cache", "path": True}
    )
    """Compile the decoding steps. That needs a static cache."""


@dataclass(frozen=True)
class Beam(Decoding):
    """Beam search."""

    width: int = field(default=1, metadata={"least": 2})
    length_penalty: float = field(default=1.0, metadata={"label": "a length penalty of {}", "kept": True})
    early_stopping: bool | Literal["never", "top"] = field(
        default=False, metadata={"label": "early_stopping={!r}", "kept": True}
    )
    """See ``slow_search``. An engine with a rule of its own names that one in its traces."""
    allowed: Tokens = field(default=(), metadata={"label": "a restricted vocabulary", "kept": True})
    """Restrict the search to these tokens, without renormalising their probabilities."""


@dataclass(frozen=True)
class Forced(Decoding):
    """The tokens were given, and scored in one pass."""


@dataclass(frozen=True, eq=False)
class Trace:
    """One sequence that an engine produced, with whatever evidence the engine gives for it."""

    prompt: Tokens
    tokens: Tokens
    settings: Decoding
    precision: Precision
    logits: Floats | None = None
    """One row for each token. Log-probabilities do as well: rows are centred before they are compared."""
    top: tuple[Ints, Floats] | None = None
    """Ids and log-probabilities of the likeliest tokens, one row for each token."""
    logprobs: Floats | None = None
    """The log-probability of each token."""
    score: float | None = None
    """A beam's score, as the engine reports it."""
    divisor: float = 1.0
    """What the engine declares that it divided the summed log-probability by to get ``score``."""
    routes: tuple[Ints, ...] | None = None
    """For each router of a mixture of experts, its choices at each input position."""
    path: str = ""
    """What was seen to run, in words."""
    default_attention: str | None = None
    """The implementation that the engine runs where the settings name no kernel, if it tells."""
    temperature: float = 1.0
    """What the logits are meant to have been divided by, before the scores were taken. The reference does the same."""

    def head(self, steps: int) -> Trace:
        """The trace of the first ``steps`` tokens. A beam's score covers all steps, so it is dropped."""
        inputs = len(self.prompt) + len(self.settings.prefix) + steps - 1
        return replace(
            self,
            tokens=self.tokens[:steps],
            logits=None if self.logits is None else self.logits[:steps],
            top=None if self.top is None else (self.top[0][:steps], self.top[1][:steps]),
            logprobs=None if self.logprobs is None else self.logprobs[:steps],
            score=None,
            routes=None if self.routes is None else tuple(route[:inputs] for route in self.routes),
        )


@dataclass(frozen=True)
class Constraint:
    """What constrained decoding must keep the output to: a list of choices, a regular expression or a schema."""

    kind: Literal["choice", "regex", "json"]
    value: Any

    def __str__(self) -> str:
        return f"the {self.kind.replace('json', 'JSON schema')} {self.value!r}"


@dataclass(frozen=True)
class Masked:
    """One output under a constraint, and what the mask did on the way."""

    text: str
    tokens: Tokens
    ended: bool
    masked_steps: int
    moved: float
    """The largest change in the score of a token that was allowed."""
    allows_unknown: bool


@dataclass(frozen=True, eq=False)
class Router:
    """One router's true scores, and the choices that both reference passes were made to follow."""

    truth: Floats
    """A streamed reference keeps only the scores that decide anything. All others are minus infinity."""
    error: float
    """The most by which a score of the plain pass differs."""
    chosen: Ints


@dataclass(frozen=True, eq=False)
class Rescored:
    """The reference's logits for the tokens of a trace: one row for each token."""

    truth: Floats
    """The logits of the pass in higher precision."""
    plain: Floats
    """The logits of the pass in the trace's own precision. Their distance from ``truth`` is the noise floor."""
    precision: Precision
    length: int
    """The number of tokens in the pass, prompt included."""
    softmax_error: Floats
    """What a float32 log-softmax adds to each whole row of ``plain``. Over a large vocabulary it drops small terms."""
    routers: tuple[Router, ...] = ()
    chosen: Floats | None = None
    """Each token's own log-probability, where a pass without a cache gives only those. Rows then only rank tokens."""
