"""One pass of the reference as data, and how a model runs it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from inferdiff.core.errors import NotRun, first_line
from inferdiff.core.failures import out_of_memory
from inferdiff.core.trace import Ints, Precision, Tokens
from inferdiff.engines.transformers.calls import last_logits
from inferdiff.engines.transformers.loading import decoder_start


@dataclass(frozen=True, eq=False)
class Pass:
    """A prompt with one or more outputs of one length, of which the last ``count`` positions are scored."""

    prompt: Tokens
    outputs: tuple[Tokens, ...]
    count: int
    precision: Precision | None = None
    """The rounding that it emulates. Without any, it is a pass of the truth."""
    given: int = 0
    """How many tokens the engine was given. They set the scale of a cache of 8 bits."""
    change: tuple[str, float] | None = None
    """A setting of the model, with the factor by which it is changed."""
    routes: Sequence[Ints] | Pass | None = field(default=None, repr=False)
    """The choices that its routers follow: given ones, or those of another pass. Without any, they make their own."""
    blocks: int = 0
    """If not zero, attention takes so many queries at a time."""

    @property
    def tokens(self) -> int:
        return len(self.prompt) + len(self.outputs[0])

    @property
    def measures_routers(self) -> bool:
        """Whether it is a plain pass beside its truth, so that their routers' scores can be compared."""
        return self.precision is not None and isinstance(self.routes, Pass)

    @functools.cached_property
    def inputs(self) -> tuple[object, ...]:
        """All that its scores depend on, apart from its routes."""
        return self.prompt, self.outputs, self.count, self.precision, self.given, self.change, self.blocks


@dataclass(frozen=True)
class Scored:
    """What a pass gives."""

    logits: torch.Tensor
    """By output, position and token."""
    router_scores: Sequence[torch.Tensor]
    routes: Sequence[torch.Tensor]
    router_errors: Sequence[float] = ()
    """Of a pass that ``measures_routers``: for each, how far rounding has moved its scores."""


def errors_of_routers(true_scores: Sequence[torch.Tensor], plain_scores: Sequence[torch.Tensor]) -> list[float]:
    differences = (plain.to(true) - true for true, plain in zip(true_scores, plain_scores, strict=True))
    return [float(difference.nan_to_num(0, 0, 0).abs().max()) for difference in differences]


def forward(model: Any, prompt: Tokens, outputs: Sequence[Tokens], count: int, **more: Any) -> torch.Tensor:
    """The logits at the last ``count`` positions of each output. Outputs have one length, so none is padded."""
    if model.config.is_encoder_decoder:
        start = decoder_start(model)
        rows = {"input_ids": [prompt] * len(outputs), "decoder_input_ids": [(start, *output) for output in outputs]}
    else:
        rows = {"input_ids": [(*prompt, *output) for output in outputs]}
    inputs = {name: torch.tensor(value, device=model.device) for name, value in rows.items()}
    logits: torch.Tensor = model(**inputs, use_cache=False, **more, **last_logits(model, count)).logits
    return logits[:, -count:]


@contextlib.contextmanager
def failing_as_not_run() -> Iterator[None]:
    """A failure of the reference is never the engine's."""
    try:
        yield
    except NotRun:
        raise
    except Exception as error:
        cause = "ran out of memory" if out_of_memory(error) else f"failed: {first_line(error)}"
        raise NotRun(f"the reference pass {cause}") from error
