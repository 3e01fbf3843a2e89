"""Run variations of a failing call, and say whether each shows the same fault."""

from __future__ import annotations

from inferdiff.checks.evidence import Evidence
from inferdiff.checks.judge import Judge
from inferdiff.checks.promises import judge_call
from inferdiff.checks.subject import Subject
from inferdiff.core.budget import SMALL, Budget
from inferdiff.core.calls import Call, Generate, Search
from inferdiff.core.errors import FATAL, IN_THE_SCORES, Finding, NotRun, UsageError
from inferdiff.diagnose.needs import as_greedy
from inferdiff.diagnose.shrinking import symptom
from inferdiff.engines.mixins import HasTorchModules
from inferdiff.judge.search import slow_search

_CLEARLY = 3.0
"""A call agrees only if its errors are this many times smaller than the finding's. Less may be chance."""


class Experiments:
    def __init__(self, subject: Subject, finding: Finding, budget: Budget) -> None:
        self._subject = subject
        self._finding = finding
        self._budget = budget

    def shows(self, call: Call, *, cache: bool = True, dtype: str | None = None) -> bool | None:
        """Whether the call shows the fault. ``None`` if it did not run, failed in another way, or came close."""
        self._budget.check()
        subject = self._subject
        if dtype and (subject.sources.parameters >= SMALL or not subject.plugin.loads_in_any_dtype):
            return None
        if not cache and not isinstance(subject.plugin, HasTorchModules):
            return None
        judge = Judge(subject.in_dtype(dtype) if dtype else subject, Evidence())
        try:
            self._run(judge, call, cache)
        except (NotRun, UsageError):
            return None
        except Finding as finding:
            if finding.kind in FATAL:
                self._budget.end()
            return True if self._is_the_same_fault(finding) else None
        measure = self._finding.origin.measure
        largest_multiple = max(judge.evidence.multiples.values(), default=0.0)
        came_close = measure and _CLEARLY * largest_multiple > measure.multiple
        return None if came_close else False

    def _is_the_same_fault(self, finding: Finding) -> bool:
        both_in_the_scores = finding.kind in IN_THE_SCORES and self._finding.kind in IN_THE_SCORES
        return both_in_the_scores or symptom(finding) == symptom(self._finding)

    def _run(self, judge: Judge, call: Call, cache: bool) -> None:
        recorder = judge.subject.recorder
        if cache:
            result = recorder.run(call)
        else:
            result = judge.subject.apply_to_engine(
                "transformers.experiments:without_cache", call.method, call.arguments
            )
        if self._finding.verdict == "crashed":
            return
        judge_call(judge, call, result)
        if self._finding.kind == "search" and isinstance(call, Search):
            for beams in result:
                judge.same_beams(beams, slow_search, "a slow search")
        elif self._finding.kind == "tokens" and isinstance(call, Generate | Search):
            if isinstance(call, Search) and call.settings.end_tokens and call.settings.early_stopping is not True:
                raise NotRun("such a beam may rightly go on past an end token")
            [greedy] = recorder.run(Generate(call.prompts, as_greedy(call.settings)))
            judge.same_tokens(call.rows(result)[0][0], greedy, "greedy decoding")
