"""Outlines makes a model's output satisfy a constraint, and changes nothing else."""

from __future__ import annotations

import pytest

from inferdiff.checks.constrained import Constraints
from inferdiff.checks.judge import Judge
from inferdiff.core.trace import Constraint
from inferdiff.inputs import draws
from inferdiff.plugin.declarations import costs, needs, one_dtype
from inferdiff.runner.cases import cases

pytestmark = needs("constraints")

PROMPTS = ["Is the ferry late?", "A"]
LISTS = {"repeated": ["no", "yes, at 7", "no"], "prefix": ["no", "none"]}
SCHEMA = {
    "type": "object",
    "properties": {"late": {"type": "boolean"}, "by": {"enum": ["sea", "air"]}},
    "required": ["late", "by"],
    "additionalProperties": False,
}
CONSTRAINTS = {
    "choice": Constraint("choice", LISTS["repeated"] + LISTS["prefix"]),
    "regex": Constraint("regex", r"[0-9]{1,3}(:[0-5][0-9])?[a-z]{1,4}"),
    "json": Constraint("json", SCHEMA),
}
flags = draws.last_if_lean(draws.choices(False, True, fixed=[False, True]))


@pytest.fixture
def constraints(judge: Judge) -> Constraints:
    return Constraints(judge)


@pytest.mark.parametrize("kind", CONSTRAINTS)
@costs(2, rank=250)
@cases(batched=flags, no_pad=flags, spare=flags)
def test_output_satisfies_constraint(
    constraints: Constraints, judge: Judge, kind: str, batched: bool, no_pad: bool, spare: bool
) -> None:
    """Exact: the output is valid, and the mask leaves allowed scores as they were and allows no unknown token.

    Alone and batched, with and without a pad token, and with a model that has more tokens than its tokenizer.
    """
    prompts = PROMPTS if batched else PROMPTS[:1]
    constraints.outputs_satisfy(CONSTRAINTS[kind], prompts, no_pad=no_pad, spare=spare)


@one_dtype()
@pytest.mark.parametrize("listed", LISTS)
@cases()
def test_every_choice_is_reachable(constraints: Constraints, judge: Judge, listed: str) -> None:
    """Exact: the mask allows each choice to its end, also one that is listed twice or starts with another."""
    constraints.allow_each(LISTS[listed])


@cases(batched=flags)
def test_a_met_constraint_changes_nothing(constraints: Constraints, judge: Judge, batched: bool) -> None:
    """Exact: under a constraint that the free output meets, the model generates that output."""
    constraints.keep_free_output(PROMPTS if batched else PROMPTS[:1])
