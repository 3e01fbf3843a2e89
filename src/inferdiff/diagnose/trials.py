"""Run cases and single calls aside from a check's evidence: those of an earlier run, and a diagnosis's experiments."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from inferdiff.checks.comparison import IN_THE_SCORES
from inferdiff.checks.evidence import Evidence
from inferdiff.checks.subject import Judge
from inferdiff.core.budget import SMALL, Budget
from inferdiff.core.errors import FATAL, Finding, NotRun, UsageError
from inferdiff.core.requests import Request
from inferdiff.diagnose.needs import as_greedy
from inferdiff.diagnose.shrinking import SETTINGS, Case, symptom
from inferdiff.inputs.tokens import Inputs
from inferdiff.judge.search import slow_search
from inferdiff.worker.client import beside

Check = Callable[[Case], None]

REQUEST = "request"
"""The only key of a stored input that is a call of the engine, and not the arguments of a check."""
_CLEARLY = 3.0
"""A call agrees only if its errors are this many times smaller than the finding's. Less may be chance."""


def run_case(judge: Judge, check: Check, case: Case) -> None:
    try:
        with judge.subject.recorder.simplifying(case.get(SETTINGS, {})):
            check({name: value for name, value in case.items() if name != SETTINGS})
    except Finding as finding:
        finding.input = case
        if _has_a_lone_token(judge, case):
            finding.remark("lone-token", "Its batch has a prompt of one token.")
        raise


def _has_a_lone_token(judge: Judge, case: Case) -> bool:
    """CTranslate2's Generator fails on just such batches. Only the reason can tell that known issue from others."""
    rows, subject = case.get("prompts", ()), judge.subject
    mixed = len(lengths := set(map(len, rows))) > 1 and 1 in lengths
    return mixed and subject.target.engine == "ctranslate2" and not subject.inputs.info.encoder_decoder


def keep(evidence: Evidence, finding: Finding) -> bool:
    """Whether it becomes the check's finding. The first one does, but an accepted one must hide no other."""
    if (first := evidence.finding) and (not evidence.accepts(first) or evidence.accepts(finding)):
        return False
    evidence.finding = finding
    return True


def try_case(judge: Judge, check: Check, case: Case) -> Finding | None:
    """Leaves no mark on the evidence. Raises ``NotRun`` if the case reaches no verdict."""
    with judge.evidence.aside():
        try:
            run_case(judge, check, case)
        except Finding as finding:
            finding.details = judge.evidence.details | finding.details
            return finding.with_traceback(None)
    return None


def run_earlier(judge: Judge, check: Check, fits: Callable[[Case], bool]) -> None:
    """The stored inputs of earlier findings. One that still fails becomes the evidence's finding."""
    evidence = judge.evidence
    for case in filter(fits, evidence.earlier):
        try:
            finding = try_case(judge, check, case)
        except NotRun:
            continue
        evidence.details.setdefault("replayed", []).append(case)
        if finding:
            keep(evidence, finding)
            if finding.kind in FATAL:
                raise evidence.finding or finding


def tokens_fit(value: Any, inputs: Inputs) -> bool:
    """Whether the model can take each list of token ids in a stored value."""
    if not isinstance(value, list):
        return True
    if value and all(isinstance(each, list) for each in value):
        return all(tokens_fit(each, inputs) for each in value)
    size = inputs.info.source_vocabulary or inputs.info.vocabulary
    known = all(type(each) is int and 0 <= each < size for each in value)
    return known and 0 < len(value) <= inputs.context - inputs.new_tokens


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
        if dtype and (
            subject.sources.parameters >= SMALL or subject.target.engine not in ("transformers", "ctranslate2")
        ):
            return None
        if not cache and not subject.has_modules:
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
        measure = known.scene.measure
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
