"""Two questions, kept apart: is a quantized model run and stored correctly, and what did quantizing it cost?"""

from __future__ import annotations

from inferdiff.checks import metadata
from inferdiff.checks.judge import Judge
from inferdiff.checks.quantization import weights
from inferdiff.checks.quantization.cost import Loss, measured
from inferdiff.core.interfaces import Engine
from inferdiff.core.results import PART
from inferdiff.inputs import draws
from inferdiff.plugin.declarations import also_reads, compares_output, costs, needs, reads
from inferdiff.runner.cases import cases, run_cases

pytestmark = needs("quantized")

SCORED_POSITIONS = 64


@compares_output()
@metadata.then_same_arithmetic
@costs(3, rank=25)
@cases(tokens=draws.passages())
def test_runtime_equals_dequantized(engine: Engine, judge: Judge, tokens: list[int]) -> None:
    """Up to rounding: the runtime gives what the reference gives on the dequantized weights. More is a bug."""
    judge.evidence.details[PART] = "runtime"
    judge.equal_up_to_rounding([engine.prefill(tokens, SCORED_POSITIONS, None)])


@costs(5, rank=130)
@cases()
def test_weights_lose_only_their_bits(judge: Judge) -> None:
    """Lossy: no layer's output is much further from the original's than round-to-nearest puts it. More is a bug."""
    judge.evidence.details[PART] = "weights"
    weights.are_honest(judge.subject, judge.evidence)


@costs(50, rank=930)
@reads("text")
@also_reads("code")
def test_loss_on_text(judge: Judge) -> None:
    """Lossy: KL, top-1 flips and perplexity against the 16-bit model stay within your budget."""
    run_cases(judge, measured(judge.subject, judge.evidence, Loss.on_text))


@costs(50, rank=940)
@reads("code")
def test_loss_on_code_completions(judge: Judge) -> None:
    """Lossy: first-line exact match on source code drops by no more than your budget."""
    run_cases(judge, measured(judge.subject, judge.evidence, Loss.on_code))
