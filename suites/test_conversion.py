"""A converted file says about the model what its original says."""

from __future__ import annotations

from inferdiff.harness import metadata
from inferdiff.harness.collection import needs, weightless
from inferdiff.harness.judging import Judge

pytestmark = [needs("converted"), weightless()]


def test_metadata_match_the_original(judge: Judge) -> None:
    """Exact: sizes, RoPE, norm epsilon, window, context length and special token ids are the original's."""
    metadata.same_metadata(judge.subject, judge.evidence)
