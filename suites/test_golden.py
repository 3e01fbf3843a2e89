"""The model gives what it gave when its golden was recorded."""

from __future__ import annotations

from inferdiff.checks.goldens import Goldens
from inferdiff.checks.subject import Judge
from inferdiff.plugin.collection import needs


@needs("golden")
def test_output_matches_golden(judge: Judge) -> None:
    """Up to rounding: tokens and log-probabilities are the pinned ones, even if the reference has drifted too."""
    goldens = Goldens(judge)
    if judge.subject.options.update_goldens:
        goldens.record()
    else:
        goldens.verify()
