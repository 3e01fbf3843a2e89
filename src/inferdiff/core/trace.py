"""What passes between an engine and the judge: requests, traces and the reference's rescoring."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Tokens = tuple[int, ...]
Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]


INTEGERS: dict[str, tuple[int, int | Literal["row", "fixed"]]] = {
    "int8": (127, 32),
    "int8/256": (127, 256),
    "int8/row": (127, "row"),
    "int16/fixed": (1000, "fixed"),
    "int4": (7, 32),
}
"""Symmetric integer formats: the largest integer, and how many values share a scale.

A ``fixed`` format counts in steps of one over that integer. Clipping at the end of its range is no rounding.
"""


@dataclass(frozen=True)
class Precision:
    """The number formats of the path that ran. The noise floor emulates them."""

    weights: str
    """The dtype that the model runs in. Weights that are stored in less are rounded in the reference too."""
    activations: str
    """What the inputs of matrix products are rounded to: a dtype, or one of ``INTEGERS``."""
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

    @classmethod
    def plain(cls, dtype: str) -> Precision:
        return cls(dtype, dtype, dtype)


@dataclass(frozen=True)
class Decoding:
    """Settings that all ways of decoding share."""

    new_tokens: int
    end_tokens: Tokens = ()
    prefix: Tokens = ()
    """Output tokens that are given, not generated. They follow the prompt, or start the decoder."""
    attention: str | None = None
    """A kernel that must run. ``None`` leaves the choice to the engine."""
    cache: str | None = None

    def __str__(self) -> str:
        changed = (f"{f.name}={getattr(self, f.name)!r}" for f in fields(self) if getattr(self, f.name) != f.default)
        return f"{type(self).__name__}({', '.join(changed)})"


@dataclass(frozen=True)
class Greedy(Decoding):
    chunk: int | None = None
    """Prefill the prompt this many tokens at a time."""
    micro_chunk: int | None = None
    """Have the engine split each chunk again, into micro-batches of this size."""
    draft: Literal["assistant", "lookup"] | None = None
    draft_tokens: int = 0
    compiled: bool = False
    """Compile the decoding steps. That needs a static cache."""


@dataclass(frozen=True)
class Beam(Decoding):
    width: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never", "top"] = False
    """See ``slow_search``. An engine with a rule of its own names that one in its traces."""
    allowed: Tokens = ()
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
    """What was seen to run."""

    def head(self, steps: int) -> Trace:
        """The first steps alone. A beam's score covers all steps, so it is dropped."""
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
    """One router's scores in both reference passes, and the choices that both were made to follow."""

    truth: Floats
    plain: Floats
    chosen: Ints


@dataclass(frozen=True, eq=False)
class Rescored:
    """The reference's logits for the tokens of a trace: one row for each token."""

    truth: Floats
    """From the pass in higher precision."""
    plain: Floats
    """From the pass in the trace's own precision. Its distance from ``truth`` is the noise floor."""
    precision: Precision
    length: int
    """The number of tokens in the pass, prompt included."""
    softmax_error: Floats
    """What a float32 log-softmax adds to each whole row of ``plain``. Over a large vocabulary it drops small terms."""
    routers: tuple[Router, ...] = ()
    chosen: Floats | None = None
    """Where a pass without a cache gives only each token's log-probability: those. The rows then only rank tokens."""
