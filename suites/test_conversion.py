"""A converted file says about the model what its original says."""

from __future__ import annotations

from inferdiff.checks import metadata, tensors
from inferdiff.checks.judge import Judge
from inferdiff.plugin.declarations import costs, needs, one_dtype, weightless
from inferdiff.runner.cases import cases

pytestmark = needs("converted")


@weightless()
@costs(1, rank=5)
@cases()
def test_metadata_match_the_original(judge: Judge) -> None:
    """Exact: sizes, RoPE, norm epsilon, window, context length, special token ids and end tokens are the original's."""
    metadata.same_metadata(judge.subject, judge.evidence)


@needs("own_weights")
@one_dtype()
@cases()
def test_tensors_match_the_original(judge: Judge) -> None:
    """Exact: each unquantized tensor is the original's, up to the dtype that it is stored in."""
    tensors.same_tensors(judge.subject.sources, judge.subject.candidate, judge.evidence)
