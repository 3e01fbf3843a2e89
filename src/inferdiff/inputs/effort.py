"""How much work a check does under each profile."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from inferdiff.core.budget import SMALL
from inferdiff.core.options import DTYPES, Options


@dataclass(frozen=True)
class Effort:
    """The defaults are the quick profile on a small model."""

    draws: int = 2
    """Cases that Hypothesis draws, after a check's fixed ones."""
    new_tokens: int = 10
    prompt_length: int = 24
    batch: int = 3
    """The most rows of a drawn batch."""
    rows: int = 9
    """Of the fixed batch. Kernels work on 4, 8 or 16 rows at a time."""
    searches: int = 2
    """Prompts in the fixed batch of beam searches, and for long outputs."""
    width: int = 6
    rescored_beams: int = 2
    search_length: int = 5
    ladders: int = 1
    ladder_prompt: int = 12
    ladder_length: int = 8
    block_sizes: tuple[int, ...] = (32, 128, 512)
    """Attention runs on both sides of these lengths."""
    long_prompts: tuple[int, ...] = ()
    packaged_prompts: int | None = None
    """How many of the packaged prompts run. A user's prompts always all do."""
    sentences: int | None = 64
    """How many sentences of parallel text are translated."""
    calls: int = 8
    """The most steps in one drawn order of calls."""
    windows: int | None = 12
    """Of text, for the loss of a quantization."""
    texts: int = 200
    """Texts that Hypothesis draws for a tokenizer."""
    pooled: tuple[int, int] = (16, 64)
    """The fewest and the most sequences whose positions are judged together."""
    pooled_in_float32: int = 2
    """Against so low a floor, a few show as much."""
    pooled_length: int = 128
    probes_layers: bool = True
    """Whether a bias is also sought in each half of the layers. Each sequence then takes seven more passes."""
    long_context: int = 2200
    """Past 2,048, where float16 no longer holds each position."""
    long_output: int = 400
    sampled_rows: int = 16
    """Of a batch that is sampled from."""
    sampled_length: int = 16
    steps_in_batches: int | None = None
    """Replaces ``new_tokens`` where several rows or beams run at once."""
    lean: bool = False
    """Whether a check leaves out the fixed cases that another of its cases covers."""
    postponed: tuple[str, ...] = ()
    """Slow paths that are left to the nightly profile."""


_LONGEST_ON_A_CPU = 16_400
_QUICK_SMALL = Effort()
_QUICK_LARGE = Effort(
    draws=2,
    new_tokens=8,
    rows=3,
    searches=1,
    width=4,
    ladder_prompt=32,
    ladder_length=12,
    block_sizes=(32, 128),
    sentences=16,
    long_context=4200,
    long_output=140,
    sampled_rows=8,
)
_LEAN: dict[str, Any] = {"lean": True, "draws": 0, "ladder_prompt": 4, "ladder_length": 4}
_LEAN |= {"sampled_rows": 16, "sampled_length": 8}
"""For a large model on a CPU. docs/reference/measurements.md says what these cuts cost."""
_NIGHTLY_SMALL = Effort(
    draws=40,
    new_tokens=24,
    prompt_length=96,
    batch=8,
    rows=17,
    width=12,
    rescored_beams=12,
    search_length=10,
    ladders=4,
    ladder_prompt=64,
    ladder_length=24,
    block_sizes=(16, 32, 64, 128, 256, 512, 1024),
    long_prompts=(2100,),
    sentences=None,
    texts=5000,
    calls=20,
    windows=None,
    pooled=(64, 64),
    pooled_in_float32=8,
    long_context=1 << 17,
    long_output=1100,
)
_NIGHTLY_LARGE = replace(_NIGHTLY_SMALL, draws=10, rescored_beams=4, search_length=8, ladders=2)
_SWEEP = Effort(
    draws=0,
    rows=3,
    searches=1,
    search_length=4,
    ladder_prompt=8,
    ladder_length=4,
    block_sizes=(32,),
    packaged_prompts=2,
    pooled=(16, 16),
    pooled_length=32,
    probes_layers=False,
    postponed=("flex", "compiled"),
)


def effort_for(options: Options, parameters: int, device: str, dtype: str) -> Effort:
    small = parameters < SMALL
    if options.profile == "sweep":
        return _SWEEP if options.checks else replace(_SWEEP, postponed=(*_SWEEP.postponed, "long", "forms"))
    if options.profile == "nightly":
        effort = _NIGHTLY_SMALL if small else _NIGHTLY_LARGE
        return replace(effort, long_context=_LONGEST_ON_A_CPU) if device == "cpu" else effort
    effort = _QUICK_SMALL if small else _QUICK_LARGE
    if device != "cpu":
        return effort
    postponed = ("flex",) if options.checks else ("flex", "compiled", *["long"] * (not small))
    effort = replace(effort, probes_layers=small, long_context=Effort.long_context)
    if not small and not options.checks:
        effort = replace(effort, **_LEAN, rows=5, steps_in_batches=4 if dtype == "float32" else None)
    # Most CPUs emulate 16-bit arithmetic, and its high floor shows less. So float32 gets most of the time, if it runs.
    if dtype == "float32" or "float32" not in (options.dtypes or DTYPES):
        return replace(effort, packaged_prompts=3 if small else None, postponed=postponed)
    unnamed = ("ladder", "exhaustive", "pooled", "long", *["grammars"] * (not options.names("constrained")))
    effort = replace(effort, draws=0, rows=3, searches=1, postponed=postponed + (() if options.checks else unnamed))
    if small:
        return replace(effort, new_tokens=8, block_sizes=(32, 128), packaged_prompts=1)
    return replace(effort, block_sizes=(32,), packaged_prompts=2)
