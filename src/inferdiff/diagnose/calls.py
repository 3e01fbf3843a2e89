"""A single call of the engine as a case, which can be stored, replayed and shrunk without the check that made it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from inferdiff.checks.case_space import Attempt, Case, CaseSpace
from inferdiff.checks.judge import Judge
from inferdiff.checks.promises import has_a_promise, judge_call
from inferdiff.core.budget import Budget, OutOfTime
from inferdiff.core.calls import Call
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.prompt import TokenPrompt
from inferdiff.diagnose.shrinking import SETTINGS, Shrinker
from inferdiff.inputs.draws import tokens_fit
from inferdiff.inputs.tokens import Inputs

REQUEST = "request"
"""The only key of a stored input that is a call of the engine, and not the arguments of a check."""


class Calls(CaseSpace):
    """A case is one call of the engine. It stands in for the input of a check that cannot shrink its own."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge

    def takes(self, case: Case) -> bool:
        try:
            return has_a_promise(Call.from_json(case.get(REQUEST)))
        except ValueError:
            return False

    def fits(self, case: Case) -> bool:
        call = Call.from_json(case[REQUEST])
        token_prompts = [prompt for prompt in call.all_prompts if isinstance(prompt, TokenPrompt)]
        return all(tokens_fit(prompt.plain(), self._judge.subject.inputs) for prompt in token_prompts)

    def run(self, case: Case) -> None:
        call = Call.from_json(case[REQUEST]).relocated(self._folder_of)
        judge_call(self._judge, call, self._judge.subject.recorder.run(call))

    def shrink(self, finding: Finding, attempt: Attempt, budget: Budget) -> Finding | None:
        if finding.origin is None or finding.kind == "drift":  # a golden pins its input
            return None
        call: Call = finding.origin.call
        if not has_a_promise(call):
            return None

        def attempt_as_a_call(smaller: Case) -> Finding | None:
            changed = call.with_arguments(**{name: smaller[name] for name in call.prompt_fields})
            return attempt({REQUEST: changed.simplified(smaller.get(SETTINGS, {})).to_json()})

        case = {name: call.arguments[name] for name in call.prompt_fields}
        subject = self._judge.subject
        return smallest(
            finding, case, attempt_as_a_call, lambda: subject.inputs, prompts=dict.fromkeys(case, 1), values={}
        )

    def _folder_of(self, what: Literal["tokenizer", "adapter"]) -> Path:
        subject = self._judge.subject
        files = subject.lora if what == "adapter" else subject.sources.checkpoint
        if files is None:
            raise NotRun(f"the stored call needs the model's {what}, and this run has none")
        return files.folder.absolute()


def smallest(
    finding: Finding,
    case: Case,
    attempt: Attempt,
    inputs: Callable[[], Inputs],
    *,
    prompts: Mapping[str, int],
    values: Mapping[str, Any],
) -> Finding:
    """The finding of the smallest case that ``Shrinker`` reaches before the budget ends."""
    shrinker = Shrinker(finding, case, attempt, functools.partial(other_tokens, inputs), prompts=prompts, values=values)
    with contextlib.suppress(OutOfTime):
        shrinker.run()
    return shrinker.finding


def other_tokens(inputs: Callable[[], Inputs], count: int, variant: int = 0) -> list[int]:
    """Token ids that no check starts from, to tell whether a fault needs its own tokens or only their number.

    ``inputs`` is a function because it loads the reference, which a finding on text or a conversation may not have.
    """
    return inputs().prompt(count, 700 + 111 * variant)
