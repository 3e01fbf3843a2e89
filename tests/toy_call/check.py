"""A check that makes an ``Embed``. test_new_engine.py appends this to suites/test_decoding.py."""

from inferdiff.checks.embedding import same_as_alone
from inferdiff.core.calls.embed import Embed

from inferdiff.plugin.declarations import costs, needs
from inferdiff.runner.cases import cases


@needs("embed")
@costs(1)
@cases()
def test_batched_embedding_equals_alone(judge, inputs):
    """Exact: a prompt gets the same vector in a padded batch as it gets alone."""
    call = Embed.of([inputs.tokens(length, 100 * length) for length in (20, 5, 12)])
    same_as_alone(judge, call, judge.subject.recorder.run(call))
