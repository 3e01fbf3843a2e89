"""The flags of a launch command change nothing but speed, or else cost no more precision than the model can bear."""

from __future__ import annotations

import pytest

from inferdiff.checks.judge import Judge
from inferdiff.checks.launch import cost, plain, shifting
from inferdiff.checks.launch.paths import PATHS, most_traffic
from inferdiff.checks.traffic import at_most
from inferdiff.plugin.declarations import compares_output, costs, needs, reads, runs_in_overtime, sends
from inferdiff.runner.cases import cases

pytestmark = [needs("restarts"), runs_in_overtime()]  # the first check reads what all the others judge


@needs("lossy_flags")
@costs(100, rank=1)
@reads("text")
@sends(lambda size: at_most(2 * cost.WINDOWS * (cost.SCORED + 1), tokens=cost.WINDOW))
@sends(lambda size: most_traffic(size, runs=2))
@cases()
def test_lossy_flags_are_bearable(judge: Judge) -> None:
    """Lossy: flags that give up precision on purpose do not ruin the model, and their cost is within the budget."""
    cost.of_the_run(judge).is_bearable(judge.evidence)


@needs("plain_run")
@costs(100, rank=3)
@sends(lambda size: at_most(12, tokens=size.chat_with_tools))
@sends(lambda size: most_traffic(size, runs=3))
@cases()
def test_template_matches_the_plain_run(judge: Judge) -> None:
    """Exact: a conversation becomes the prompt that the model's own template gives in the same program."""
    plain.of_the_run(judge).template_is_the_same(judge.evidence)


@needs("plain_run")
@compares_output()
@pytest.mark.parametrize("path", PATHS)
@costs(1, rank=4)
@sends(lambda size: at_most(0, tokens=0))  # the check of the template has read them all
@cases()
def test_scores_match_the_plain_run(judge: Judge, path: str) -> None:
    """Up to rounding: the same tokens score as they do in the same program with its optimisations off."""
    plain.of_the_run(judge).scores_are_the_same(path, judge.evidence)


@needs("context_shift")
@costs(50, rank=5)
@sends(shifting.most_traffic)
@cases()
def test_shifted_context_equals_the_shorter_prompt(judge: Judge) -> None:
    """Lossy: once a full context has dropped a few early tokens, a reply scores as after a prompt without them."""
    shifting.of_the_run(judge).loses_only_what_it_drops(judge.evidence)


@needs("context_shift")
@needs("lossy_flags")
@costs(50, rank=6)
@sends(shifting.most_traffic)
@cases()
def test_lossy_cache_survives_a_shift(judge: Judge) -> None:
    """Lossy: with the lossy flags too, a shift of the context changes no more than the dropped tokens explain."""
    shifting.of_the_run(judge).does_so_with_the_lossy_flags(judge.evidence)
