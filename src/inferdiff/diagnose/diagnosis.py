"""Shrink a finding, localise it and find the settings that it needs, within its budget."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from inferdiff.checks.evidence import Evidence
from inferdiff.checks.judge import Judge
from inferdiff.checks.promises import has_a_promise
from inferdiff.core.budget import Budget, OutOfTime
from inferdiff.core.calls import Call, Score
from inferdiff.core.deferral import FOR_LOCALISING
from inferdiff.core.errors import Finding, NotRun, Postponed, first_line
from inferdiff.core.prompt import ChatPrompt, TokenPrompt
from inferdiff.core.words import plural
from inferdiff.diagnose import localising
from inferdiff.diagnose.calls import other_tokens
from inferdiff.diagnose.experiments import Experiments
from inferdiff.diagnose.needs import Needs
from inferdiff.diagnose.shrinking import same_fault

Shrink = Callable[[Callable[[Finding], bool]], Finding]
"""Gives the smallest finding among those that a test takes for the same fault."""

_HUNG = 30.0
"""Seconds beyond the budget, after which an experiment in a worker is stopped."""


class Diagnosis:
    """The steps that follow a finding.

    The evidence holds a whole finding at every moment, so an error or Ctrl-C here costs only the diagnosis.
    """

    def __init__(self, judge: Judge, shrink: Shrink, budget: Budget, seconds_to_find: float) -> None:
        """It diagnoses the evidence's finding. ``seconds_to_find`` is about what it costs to run its case again."""
        assert judge.evidence.finding
        self._judge = judge
        self._evidence = judge.evidence
        self._aside = Judge(judge.subject, Evidence())
        """Its records are thrown away, so that experiments add nothing to the result's counts."""
        self._first = self._finding = judge.evidence.finding
        self._shrink = shrink
        self._budget = budget
        self._seconds_to_find = seconds_to_find
        self._modules: dict[Finding, dict[str, Any]] = {}

    def run(self) -> None:
        subject = self._judge.subject
        with subject.host.worker.limited(self._budget.seconds + _HUNG), np.errstate(all="ignore"):
            with self._step("Shrinking"):
                self._adopt(self._shrunk())
            if subject.deferral.refusals:
                self._evidence.note("Shrinking ended early, to spare readings of the weights: see --diagnose.")
            if not subject.deferral.must_wait:  # or else a smaller case may yet take this one's place
                with subject.deferral.within_rounds(FOR_LOCALISING):
                    self._localise()

    def _localise(self) -> None:
        subject = self._judge.subject
        budget = self._budget
        finding = self._finding
        with self._step("Comparing tokens"):
            finding.diagnosis |= localising.in_tokens(self._aside, finding)
        with self._step("Comparing modules"):
            finding.diagnosis |= self._in_modules(finding)
        with self._step("Comparing tensors"):
            finding.diagnosis |= localising.in_files(self._judge, finding, budget)
        if finding.origin and has_a_promise(finding.origin.call) and finding.kind != "drift":
            with self._step("Trying other settings"):
                shows = Experiments(subject, finding, budget).shows
                others = functools.partial(other_tokens, lambda: subject.inputs)
                needs = Needs(finding.origin, self._first.origin.call, shows, others)
                if sentence := needs.sentence(subject.dtype):
                    finding.diagnosis |= {"needs": sentence, "dtypes": needs.dtypes}

    @contextlib.contextmanager
    def _step(self, name: str) -> Iterator[None]:
        try:
            yield
        except (OutOfTime, Postponed):
            pass
        except Exception as error:
            self._evidence.note(f"{name} stopped: {error if isinstance(error, NotRun) else first_line(error)}")

    def _shrunk(self) -> Finding:
        """The finding of the smallest case that goes wrong in the same module as the first.

        Naming a module doubles the cost of a try. So the tries name one only in a second round, after shrinking
        without it has led to another module.
        """
        smallest = self._shrink(lambda smaller: same_fault(self._first, smaller))
        if smallest is self._first or self._seconds_to_find > self._budget.left / 3:
            return smallest
        module = self._module(self._first)
        if module is None or self._module(smallest) == module:
            return smallest
        return self._shrink(lambda smaller: same_fault(self._first, smaller) and self._module(smaller) == module)

    def _adopt(self, finding: Finding) -> None:
        if finding is not self._first:
            self._evidence.finding = self._finding = finding
            if self._first.origin:
                self._evidence.note(f"Shrunk from {_described(self._first.origin.call)}.")
            if "degenerate" in self._first.tags - finding.tags:
                self._evidence.note(f"Before shrinking: {self._first.reason}")

    def _module(self, finding: Finding) -> str | None:
        with contextlib.suppress(Exception):  # the step that compares modules says why
            return self._in_modules(finding).get("module")
        return None

    def _in_modules(self, finding: Finding) -> dict[str, Any]:
        if finding not in self._modules:
            if finding is self._first:
                self._budget.check(keeping=self._seconds_to_find / self._budget.seconds)
            self._modules[finding] = localising.in_modules(self._aside, finding)
        return self._modules[finding]


def _described(call: Call) -> str:
    """A call in a few words, as in "Greedy(new_tokens=10) on 24 + 7 tokens"."""
    prompts = call.all_prompts
    if not prompts:
        return str(call)
    what = "one pass" if isinstance(call, Score) else getattr(call, "settings", type(call).__name__)
    lengths = [f"{len(prompt):,}" for prompt in prompts if isinstance(prompt, TokenPrompt)]
    if lengths:
        return f"{what} on {' + '.join(lengths)} tokens"
    if isinstance(prompts[0], ChatPrompt):
        return f"a conversation of {plural(len(prompts[0].messages), 'message')}"
    return f"a text of {plural(len(prompts[0].plain()), 'character')}"
