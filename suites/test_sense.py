"""Without any reference, a server still must do what every language model does."""

from __future__ import annotations

from inferdiff.checks.itself import copying, language, looping
from inferdiff.checks.judge import Judge
from inferdiff.core.serving import Server
from inferdiff.plugin.declarations import compares_output, costs, needs, sends
from inferdiff.runner.cases import cases

pytestmark = [needs("own_scores"), compares_output()]


@costs(3, rank=2)  # before the plain run, whose first verdict takes two more starts
@sends(lambda size: language.TRAFFIC)
@cases()
def test_natural_text_scores_as_language(engine: Server, judge: Judge) -> None:
    """Plain sense: the next token of ordinary English is often among the model's likeliest."""
    language.reads_as_language(judge, engine)


@costs(5, rank=110)
@sends(lambda size: looping.TRAFFIC)
@cases()
def test_output_does_not_repeat_endlessly(engine: Server, judge: Judge) -> None:
    """Plain sense: ordinary English is not continued with one token, or with a loop that sampling does not end."""
    looping.does_not_repeat_endlessly(judge, engine)


@costs(20, rank=900)
@sends(copying.traffic)
@cases()
def test_start_of_a_long_context_is_kept(engine: Server, judge: Judge) -> None:
    """Plain sense: a model that copies a list in a short context does not lose it all at once in a longer one."""
    copying.copies_from_the_start(judge, engine)
