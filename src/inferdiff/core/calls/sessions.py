"""The call that takes a step in a session, where an engine keeps its state from one step to the next."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from inferdiff.core.calls.base import Call
from inferdiff.core.steps import Step
from inferdiff.core.words import plural


@dataclass(frozen=True)
class InSession(Call):
    """Takes the steps in order in one session. Its result is the traces of the last step.

    A session that has just taken all steps but the last takes only that one. Any other starts anew. So a check can
    follow an order step by step, and yet each call holds all that it takes to make it again.
    """

    method = "in_session"
    session: str
    """The session's name. Sessions of different names live side by side."""
    steps: tuple[Step, ...]

    def rows(self, result: Any) -> list[list[Any]]:
        return [list(result)]

    def __str__(self) -> str:
        return ", then ".join(map(_described, self.steps))


def _described(step: Step) -> str:
    if step["call"] == "set":
        return f"{step['name']} = {step['value']!r}"
    argument = plural(len(step["prompt"]), "token") if "prompt" in step else ""
    return f"{step['call']}({argument})"
