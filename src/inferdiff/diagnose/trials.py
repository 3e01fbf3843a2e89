"""Single calls of an engine: as cases to store and shrink, and as the experiments of a diagnosis."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from inferdiff.checks.case_space import Attempt, Case, CaseSpace
from inferdiff.checks.evidence import Evidence
from inferdiff.checks.subject import Judge
from inferdiff.core.budget import SMALL, Budget, OutOfTime
from inferdiff.core.errors import FATAL, IN_THE_SCORES, Finding, NotRun, UsageError
from inferdiff.core.requests import Request
from inferdiff.diagnose.needs import as_greedy
from inferdiff.diagnose.shrinking import SETTINGS, Shrinker, symptom
from inferdiff.inputs.draws import tokens_fit
from inferdiff.inputs.tokens import Inputs
from inferdiff.judge.search import slow_search
from inferdiff.worker.client import beside

REQUEST = "request"
"""The only key of a stored input that is a call of the engine, and not the arguments of a check."""
_CLEARLY = 3.0
"""A call agrees only if its errors are this many times smaller than the finding's. Less may be chance."""


class Calls(CaseSpace):
    """A case is one call of the engine. It stands in for the input of a check that cannot shrink its own."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge

    def takes(self, case: Case) -> bool:
        with contextlib.suppress(KeyError, TypeError, ValueError):
            return bool(Request.from_json(case[REQUEST]))
        return False

    def fits(self, case: Case) -> bool:
        return all(tokens_fit(value, self._judge.subject.inputs) for value in case[REQUEST]["arguments"].values())

    def run(self, case: Case) -> None:
        judge_call(self._judge, Request.from_json(case[REQUEST]))

    def shrink(self, finding: Finding, attempt: Attempt, budget: Budget) -> Finding | None:
        if finding.origin is None or finding.kind == "drift":  # a golden pins its input
            return None
        call: Request = finding.origin.call
        case = {name: value for name, value in call.to_json()["arguments"].items() if isinstance(value, list)}

        def as_a_call(smaller: Case) -> Finding | None:
            changed = Request(call.method, call.arguments | {name: smaller[name] for name in case})
            return attempt({REQUEST: changed.simplified(smaller.get(SETTINGS, {})).to_json()})

        least = {name: [[0]] if isinstance(value[0], list) else [0] for name, value in case.items()}
        return smallest(finding, case, least, as_a_call, self._judge.subject.inputs)


def smallest(finding: Finding, case: Case, least: Case, attempt: Attempt, inputs: Inputs) -> Finding:
    """Shrink a case of token ids and settings. ``least`` has the simplest value of each."""
    shrinker = Shrinker(finding, case, least, attempt, functools.partial(other_tokens, inputs))
    with contextlib.suppress(OutOfTime):
        shrinker.run()
    return shrinker.finding


def other_tokens(inputs: Inputs, count: int, variant: int = 0) -> list[int]:
    return inputs.prompt(count, 700 + 111 * variant)


def judge_call(judge: Judge, call: Request, result: Any = None) -> None:
    """What every call promises, whatever the check. It is made here, unless its result is given."""
    rows = call.rows(call.run(judge.subject.engine) if result is None else result)
    if call.method == "search":
        judge.beams_survive_rescoring(rows)
    else:
        judge.equal_up_to_rounding(trace for traces in rows for trace in traces)


class Experiments:
    """Whether other calls show a finding's fault."""

    def __init__(self, judge: Judge, finding: Finding, budget: Budget) -> None:
        self._subject = judge.subject
        self._finding = finding
        self._budget = budget

    def __call__(self, call: Request, *, cache: bool = True, dtype: str | None = None) -> bool | None:
        self._budget.check()
        subject, known = self._subject, self._finding
        if dtype and (subject.sources.parameters >= SMALL or not subject.plugin.tries_other_dtypes):
            return None
        if not cache and not subject.plugin.has_modules:
            return None
        judge = Judge(subject.in_dtype(dtype) if dtype else subject, Evidence())
        try:
            self._run(judge, call, cache)
        except (NotRun, UsageError):
            return None
        except Finding as finding:
            if finding.kind in FATAL:
                self._budget.end()
            return (
                True if symptom(finding) == symptom(known) or {finding.kind, known.kind} <= set(IN_THE_SCORES) else None
            )
        measure = known.origin.measure
        close = measure and _CLEARLY * max(judge.evidence.multiples.values(), default=0.0) > measure.multiple
        return None if close else False

    def _run(self, judge: Judge, call: Request, cache: bool) -> None:
        engine, kind = judge.subject.engine, self._finding.kind
        uncached = functools.partial(beside, judge.subject.bare_engine, "transformers.experiments:without_cache")
        result = call.run(engine) if cache else uncached(call.method, call.arguments)
        if self._finding.verdict == "crashed":
            return
        judge_call(judge, call, result)
        if kind == "search" and call.method == "search":
            for beams in result:
                judge.same_beams(beams, slow_search, "a slow search")
        elif kind == "tokens":
            settings = call.arguments["settings"]
            if call.method == "search" and settings.end_tokens and settings.early_stopping is not True:
                raise NotRun("such a beam may rightly go on past an end token")
            [plain] = engine.generate(call.arguments["prompts"], as_greedy(settings))
            judge.same_tokens(call.rows(result)[0][0], plain, "greedy decoding")
