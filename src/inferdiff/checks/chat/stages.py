"""The stages of a greedy request, in order. Each takes what the server made of the stage before as given."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from inferdiff.checks.chat import greedy, parsing, scores, stopping, template, tool_calls, truncation, usage
from inferdiff.checks.chat.turn import Turn
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NotRun

CHECKED = "stages"
"""In a result's details: for each stage, in how many conversations it was checked."""

_STAGES: dict[str, Callable[[Turn], bool]] = {
    "template": template.text_is_the_models,
    "token ids": template.ids_are_the_models,
    "scores": scores.are_the_references,
    "choices": scores.choices_are_the_references,
    "logprobs": scores.agree_with_each_other,
    "sampler": greedy.is_greedy,
    "stop": stopping.ends_rightly,
    "usage": usage.counts_are_right,
    "text": parsing.text_is_as_generated,
    "calls": tool_calls.are_as_written,
    "fields": parsing.fields_are_valid,
}
"""Each records what it compares, raises a finding if that is wrong, and returns whether it could be checked."""


def findings(turn: Turn) -> Iterator[Finding]:
    """The findings of all stages. A wrong stage does not end the others, so an accepted finding hides none."""
    if finding := truncation.of_a_conversation(turn):
        yield finding  # a prompt that was cut would fail the other stages, which would name the wrong cause
        return
    evidence = turn.judge.evidence
    checked = evidence.details.setdefault(CHECKED, {})
    for name, stage in _STAGES.items():
        try:
            if stage(turn):
                evidence.paths[name] = None
                checked[name] = checked.get(name, 0) + 1
        except NotRun as reason:
            evidence.note(f"The stage '{name}' was not always checked: {str(reason).rstrip('.')}.")
        except Finding as finding:
            yield turn.with_origin(finding)
    evidence.record(Aspect.REPLIES, Against.REQUEST)  # its fields, which every reply has
