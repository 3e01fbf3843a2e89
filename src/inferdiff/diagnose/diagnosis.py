"""Shrink a finding, localise it and find the settings that it needs, within its budget."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from inferdiff.checks.evidence import Evidence
from inferdiff.checks.subject import Judge
from inferdiff.core.budget import OutOfTime, budget_for
from inferdiff.core.errors import FATAL, Finding, NotRun, first_line
from inferdiff.core.requests import Request
from inferdiff.diagnose import localising
from inferdiff.diagnose.needs import Needs
from inferdiff.diagnose.shrinking import DEGENERATE, Case, Shrinker, same_fault
from inferdiff.diagnose.trials import Check, Experiments, try_case

_FOR_LATER = 0.4
"""The share of the budget that shrinking leaves to the other steps."""
_HUNG = 30.0
"""Seconds beyond the budget, after which an experiment in a worker is stopped."""


class Diagnosis:
    """The evidence holds a whole finding at every moment, so an error or Ctrl-C here costs only the diagnosis."""

    def __init__(self, judge: Judge, finding: Finding, seconds_to_find: float) -> None:
        """``seconds_to_find`` is about what it costs to run the finding's case again."""
        self._evidence = judge.evidence
        self._evidence.finding = self._first = self._finding = finding
        self._judge = judge
        self._aside = Judge(judge.subject, Evidence())
        self._budget = budget_for(judge.subject.options, judge.subject.sources.parameters)
        self._seconds_to_find = seconds_to_find
        self._modules: dict[Finding, dict[str, Any]] = {}

    def run(
        self,
        check: Check | None = None,
        case: Case | None = None,
        least: Callable[[], Mapping[str, Any]] = dict,
        stored: Callable[[Finding], Case | None] = lambda finding: finding.input,
    ) -> Finding:
        """Without a ``check`` that runs the ``case`` again, nothing is shrunk."""
        self._evidence.diagnosed = True
        first, budget = self._first, self._budget
        if not budget.seconds or first.kind in FATAL or self._evidence.accepts(first):
            return first
        with self._judge.subject.host.worker.limited(budget.seconds + _HUNG), np.errstate(all="ignore"):
            if check and case is not None:
                with self._step("Shrinking"):
                    self._adopt(self._shrunk(check, case, least()), stored)
            finding = self._finding
            with self._step("Comparing tokens"):
                finding.diagnosis |= localising.in_tokens(self._aside, finding)
            with self._step("Comparing modules"):
                finding.diagnosis |= self._in_modules(finding)
            with self._step("Comparing tensors"):
                finding.diagnosis |= localising.in_files(self._judge, finding, budget)
            if finding.scene and finding.kind != "drift":
                with self._step("Trying other settings"):
                    shows = Experiments(self._judge, finding, budget)
                    needs = Needs(finding.scene, first.scene.call, shows, self._other_tokens)
                    if sentence := needs.sentence(self._judge.subject.dtype):
                        finding.diagnosis |= {"needs": sentence, "dtypes": needs.dtypes}
        if note := budget.note():
            self._evidence.note(note)
        return finding

    @contextlib.contextmanager
    def _step(self, name: str) -> Iterator[None]:
        try:
            yield
        except OutOfTime:
            pass
        except Exception as error:
            self._evidence.note(f"{name} stopped: {error if isinstance(error, NotRun) else first_line(error)}")

    def _shrunk(self, check: Check, case: Case, least: Mapping[str, Any]) -> Finding:
        """Naming a module doubles the cost of a try. So each try names one only if the result had another."""
        smallest = self._smallest(check, case, least, lambda finding: True)
        if smallest is self._first or self._seconds_to_find > self._budget.left / 3:
            return smallest
        module = self._module(self._first)
        if module is None or self._module(smallest) == module:
            return smallest
        return self._smallest(check, case, least, lambda finding: self._module(finding) == module)

    def _smallest(self, check: Check, case: Case, least: Mapping[str, Any], fits: Callable[[Finding], bool]) -> Finding:
        def attempt(smaller: Case) -> Finding | None:
            self._budget.check(keeping=_FOR_LATER)
            try:
                found = try_case(self._judge, check, smaller)
            except NotRun:
                return None
            if found and found.kind in FATAL:
                self._budget.end()
            # An accepted finding in place of this one would turn the run green.
            same = found and same_fault(self._first, found) and not self._evidence.accepts(found) and fits(found)
            return found if same else None

        shrinker = Shrinker(self._first, case, least, attempt, self._other_tokens)
        with self._step("Shrinking"):
            shrinker.run()
        return shrinker.finding

    def _adopt(self, finding: Finding, stored: Callable[[Finding], Case | None]) -> None:
        if finding is not self._first:
            finding.input = stored(finding)
            self._evidence.finding = self._finding = finding
            if self._first.scene:
                self._evidence.note(f"Shrunk from {_described(self._first.scene.call)}.")
            if DEGENERATE in self._first.reason and DEGENERATE not in finding.reason:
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

    def _other_tokens(self, count: int, variant: int = 0) -> list[int]:
        return self._judge.subject.inputs.prompt(count, 700 + 111 * variant)


def _described(call: Request) -> str:
    lengths = []
    for value in call.arguments.values():
        if isinstance(value, list | tuple):
            lengths += [len(each) for each in value] if isinstance(value[0], list | tuple) else [len(value)]
    what = call.arguments.get("settings", "one pass")
    return f"{what} on {' + '.join(f'{length:,}' for length in lengths)} tokens"
