"""Every fast kernel gives what eager code gives. A check passes only if its kernel was seen to run.

Most variants are attention kernels. ``hub`` stands for those that an engine fetches for a model's other layers.
"""

from __future__ import annotations

import pytest

from inferdiff.checks.judge import Judge
from inferdiff.core.interfaces import Engine
from inferdiff.core.kernels import HUB
from inferdiff.core.trace import Greedy
from inferdiff.inputs import draws
from inferdiff.inputs.tokens import Inputs
from inferdiff.plugin.declarations import compares_output, compiles, costs, needs, slow_kernel, variants
from inferdiff.runner.cases import cases

pytestmark = [
    needs("attention"),
    variants("kernel", "kernels", one_runs=True),
    compiles("flex"),
    slow_kernel("flex", "flex attention takes minutes to compile on a CPU"),
    compares_output(),
]

SCORED_POSITIONS = 32


@pytest.fixture(autouse=True)
def _note_attention_features(engine: Engine, judge: Judge) -> None:
    if features := engine.info.attention_features:
        judge.evidence.note(f"This model has {', '.join(features)}.")


@costs(3, rank=30)
@cases(tokens=draws.around_blocks())
def test_prefill_equals_eager(engine: Engine, judge: Judge, kernel: str, tokens: list[int]) -> None:
    """Up to rounding: the kernel agrees with eager attention in one pass, on both sides of its block sizes."""
    trace = engine.prefill(tokens, SCORED_POSITIONS, kernel)
    with judge.suspecting(lambda: [engine.prefill(tokens, SCORED_POSITIONS, "eager")], blame(kernel)):
        judge.equal_up_to_rounding([trace])


@costs(3, rank=150)
@cases(prompt=draws.before_blocks())
def test_decoding_equals_eager(engine: Engine, judge: Judge, inputs: Inputs, kernel: str, prompt: list[int]) -> None:
    """Up to rounding: the kernel agrees with eager attention while decoding from a cache, across a block size."""
    decodes_like_eager(engine, judge, kernel, [prompt], inputs.new_tokens)


@needs("batches")
@costs(2, rank=160)
@cases(prompts=draws.batches(2))
def test_padding_equals_eager(
    engine: Engine, judge: Judge, inputs: Inputs, kernel: str, prompts: list[list[int]]
) -> None:
    """Up to rounding: the kernel agrees with eager attention on a padded batch."""
    decodes_like_eager(engine, judge, kernel, prompts, inputs.steps_in_batches)


def decodes_like_eager(engine: Engine, judge: Judge, kernel: str, prompts: list[list[int]], steps: int) -> None:
    traces = engine.generate(prompts, Greedy(steps, attention=kernel))
    with judge.suspecting(lambda: engine.generate(prompts, Greedy(steps, attention="eager")), blame(kernel)):
        judge.equal_up_to_rounding(traces)


def blame(kernel: str) -> str:
    if kernel == HUB:
        return "The same call is right without hub kernels. `use_kernels=False` or USE_HUB_KERNELS=0 avoids them."
    return f"The same call is right with eager attention, so the fault is in the {kernel} kernel or its inputs."
