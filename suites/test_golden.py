"""The model gives what it gave when its golden was recorded."""

from __future__ import annotations

from collections.abc import Iterable

from inferdiff.checks.goldens import Goldens
from inferdiff.checks.judge import Judge
from inferdiff.core.errors import Finding
from inferdiff.plugin.declarations import also_reads, compares_output, costs, needs, reads
from inferdiff.runner.cases import cases


@needs("golden")
@compares_output()
@costs(2, rank=35)
@reads("goldens")
@also_reads("prompts")
@cases()
def test_output_matches_golden(judge: Judge) -> Iterable[Finding]:
    """Up to rounding: tokens and log-probabilities are the pinned ones, even if the reference has drifted too."""
    goldens = Goldens(judge)
    if judge.subject.options.update_goldens:
        goldens.record()
        return ()
    return goldens.verify()
