"""A LoRA adapter gives what its merged weights give, and only to the requests that ask for it."""

from __future__ import annotations

from inferdiff.checks import lora
from inferdiff.checks.judge import Judge
from inferdiff.checks.traffic import at_most
from inferdiff.core.interfaces import Engine
from inferdiff.core.trace import Greedy
from inferdiff.inputs import draws
from inferdiff.inputs.tokens import Inputs
from inferdiff.plugin.declarations import compares_output, costs, needs, reads, sends
from inferdiff.runner.cases import cases

pytestmark = [compares_output(), reads("lora")]


@needs("lora")
@costs(3, rank=50)
@sends(lambda size: at_most(size.cases, tokens=size.short + size.new))
@cases(prompt=draws.prompts())
def test_adapter_equals_merged_weights(judge: Judge, prompt: list[int]) -> None:
    """Up to rounding: the model with the adapter scores as one whose weights have the adapter added to them."""
    lora.as_merged(judge, [prompt], [True])


@needs("lora")
@sends(lambda size: at_most(4 * size.cases * max(3, size.effort.batch), tokens=size.short + 8 * size.new))
@cases(prompts=draws.batches(2))
def test_adapter_stays_in_its_rows(judge: Judge, prompts: list[list[int]]) -> None:
    """Up to rounding: in one batch, the requests for the adapter get it, and those for the base do not."""
    lora.as_merged(judge, prompts, [row % 2 == 1 for row in range(len(prompts))])


@needs("merged")
@cases(prompt=draws.prompts())
def test_merge_holds_the_adapter(engine: Engine, judge: Judge, inputs: Inputs, prompt: list[int]) -> None:
    """Up to rounding: the candidate scores as the original does with the adapter merged into its weights."""
    judge.equal_up_to_rounding(engine.generate([prompt], Greedy(inputs.new_tokens)))
