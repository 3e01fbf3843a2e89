"""An engine translates parallel text as its reference does. chrF and repetition are reported for each side."""

from __future__ import annotations

from inferdiff.checks.judge import Judge
from inferdiff.checks.translation import Translations
from inferdiff.plugin.declarations import compares_output, costs, needs, reads, slow_kernel, variants
from inferdiff.runner.cases import run_cases

pytestmark = [needs("parallel_text"), compares_output(), reads("parallel")]


@costs(10, rank=60)
def test_translations_match_the_reference(judge: Judge) -> None:
    """Up to rounding: batches of sentences score as the reference does, and loop only where it does."""
    run_cases(judge, Translations(judge, None))


@needs("attention")
@variants("kernel", "kernels")
@slow_kernel("flex", "flex attention takes minutes to compile on a CPU")
def test_translations_equal_eager(judge: Judge, kernel: str) -> None:
    """Up to rounding: they do so with this attention kernel too."""
    run_cases(judge, Translations(judge, kernel))
