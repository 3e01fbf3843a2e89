"""How much work a check does under each profile."""

from __future__ import annotations

from dataclasses import dataclass, replace

from inferdiff.core.budget import SMALL
from inferdiff.core.options import DTYPES, Options


@dataclass(frozen=True)
class Effort:
    """The sizes and counts of the checks' inputs. The defaults are the quick profile on a small model."""

    draws: int = 2
    """Cases that Hypothesis draws, after a check's fixed ones."""
    new_tokens: int = 10
    prompt_length: int = 24
    batch: int = 3
    """The most rows of a drawn batch."""
    rows: int = 9
    """The rows of the fixed batch. Kernels work on 4, 8 or 16 rows at a time."""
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
    """How many windows of text the loss of a quantization is measured on."""
    texts: int = 200
    """Texts that Hypothesis draws for a tokenizer."""
    pooled: tuple[int, int] = (16, 64)
    """The fewest and the most sequences whose positions are judged together."""
    pooled_in_float32: int = 2
    """Replaces ``pooled`` in float32. Against so low a floor, a few sequences show as much."""
    pooled_length: int = 128
    probes_layers: bool = True
    """Whether a bias is also sought in each half of the layers. Each sequence then takes seven more passes."""
    long_context: int = 2200
    """The tokens of a long prompt. That is past 2,048, where float16 no longer holds each position."""
    long_output: int = 400
    sampled_rows: int = 16
    """The rows of a batch that is sampled from."""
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


def longest_in_a_plain_run(profile: str) -> int:
    """The context that a server's plain run gets at most. It holds the longest prompt of the launch suite."""
    return 32_768 if profile == "nightly" else 8192


def effort_for(options: Options, parameters: int, device: str, dtype: str) -> Effort:
    """The effort for a model with so many parameters. Checks that the user names are postponed less."""
    is_small = parameters < SMALL
    if options.profile == "sweep":
        return _SWEEP if options.checks else _postponing(_SWEEP, "long", "forms")
    if options.profile == "nightly":
        effort = _NIGHTLY_SMALL if is_small else _NIGHTLY_LARGE
        return replace(effort, long_context=_LONGEST_ON_A_CPU) if device == "cpu" else effort
    if device != "cpu":
        return _QUICK_SMALL if is_small else _QUICK_LARGE
    effort = _quick_on_a_cpu(options, dtype, is_small=is_small)
    # Most CPUs emulate 16-bit arithmetic, and its high floor shows less. So float32 gets most of the time, if it runs.
    if dtype == "float32" or "float32" not in (options.dtypes or DTYPES):
        return replace(effort, packaged_prompts=3 if is_small else None)
    return _beside_float32(effort, options, is_small=is_small)


def without_a_model(effort: Effort, profile: str) -> Effort:
    """The effort for a server that is its own reference. Its model may be large, and this machine computes nothing."""
    if profile == "nightly":
        return replace(effort, long_context=_NIGHTLY_SMALL.long_context)
    return replace(effort, draws=0)


def _quick_on_a_cpu(options: Options, dtype: str, *, is_small: bool) -> Effort:
    effort = _QUICK_SMALL if is_small else _QUICK_LARGE
    effort = replace(effort, probes_layers=is_small, long_context=Effort.long_context, postponed=("flex",))
    if options.checks:
        return effort
    effort = _postponing(effort, "compiled")
    if is_small:
        return effort
    # docs/reference/measurements.md says what these cuts for a large model cost.
    return replace(
        _postponing(effort, "long"),
        lean=True,
        draws=0,
        rows=5,
        ladder_prompt=4,
        ladder_length=4,
        sampled_rows=16,
        sampled_length=8,
        steps_in_batches=4 if dtype == "float32" else None,
    )


def _beside_float32(effort: Effort, options: Options, *, is_small: bool) -> Effort:
    """The smaller effort of another dtype on a CPU, in a run that also has float32."""
    effort = replace(effort, draws=0, rows=3, searches=1)
    if not options.checks:
        effort = _postponing(effort, "ladder", "exhaustive", "pooled", "long")
        if not options.names("constrained"):
            effort = _postponing(effort, "grammars")
    if is_small:
        return replace(effort, new_tokens=8, block_sizes=(32, 128), packaged_prompts=1)
    return replace(effort, block_sizes=(32,), packaged_prompts=2)


def _postponing(effort: Effort, *paths: str) -> Effort:
    return replace(effort, postponed=(*effort.postponed, *paths))
