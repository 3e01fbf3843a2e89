"""How a check enters the case loop: with arguments to draw, as a whole, or with a space of its own."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from hypothesis import strategies as st

from inferdiff.checks.case_space import Attempt, Case, CaseSpace, OneCase
from inferdiff.checks.evidence import Evidence
from inferdiff.checks.judge import Judge
from inferdiff.checks.pooled.closer import judge_the_plain_path, look_closer, record_the_plain_path
from inferdiff.core.budget import Budget
from inferdiff.core.deferral import Asking
from inferdiff.core.errors import Finding
from inferdiff.diagnose.calls import Calls, smallest
from inferdiff.diagnose.diagnosis import Diagnosis, Shrink
from inferdiff.diagnose.flags import name_the_flags
from inferdiff.diagnose.shrinking import SETTINGS, are_simplifications
from inferdiff.inputs.draws import Draw, drawn, simplest, tokens_fit
from inferdiff.runner.loop import CaseLoop


def run_cases(judge: Judge, space: CaseSpace) -> None:
    """Run a check's cases, and raise its finding once that is diagnosed."""
    deferral = judge.subject.deferral
    tape = judge.subject.tape
    loop = CaseLoop(judge.evidence, space, Calls(judge), deferral=deferral, tape=tape)

    unshrunk: list[Finding] = []

    def diagnose(shrink: Shrink, budget: Budget, seconds_to_find: float) -> None:
        unshrunk.extend(filter(None, [judge.evidence.finding]))
        # With --diagnose, its seconds are the only limit, and those of the sweeps count.
        has_own_limit = judge.subject.options.diagnose is not None and not deferral.wanted
        with deferral.switched(Asking.AT_ONCE if has_own_limit else deferral.asking):
            is_sealed = tape and tape.is_sealed
            Diagnosis(judge, (lambda _: unshrunk[0]) if is_sealed else shrink, budget, seconds_to_find).run()

    try:
        loop.run(judge.subject.options, judge.subject.sources.parameters, diagnose)
    except Finding as finding:
        # A shrunk case is only just past its limit, so rounding under other flags could hide its fault.
        case = [*unshrunk, finding][0].input or {}
        if judge.subject.commands and loop.takes(case) and not deferral.must_wait:
            name_the_flags(judge, finding, functools.partial(loop.aside, case))
        raise
    if deferral.is_recording and judge.evidence.has_unjudged_scores:
        record_the_plain_path(judge)  # for a closer look, should those scores be unusual
    if judge.evidence.unusual and not deferral.must_wait:
        try:
            look_closer(judge)
        except Finding as finding:
            if judge.subject.commands and not deferral.must_wait:
                name_the_flags(judge, finding, functools.partial(_pooled_findings, judge))
            raise


def _pooled_findings(judge: Judge) -> list[Finding] | None:
    """What judging many positions of plain decoding finds, with no mark on the check's evidence."""
    aside = Judge(judge.subject, Evidence(time_limit=judge.evidence.time_limit))
    loop = CaseLoop(aside.evidence, OneCase(lambda _: judge_the_plain_path(aside)))
    return loop.aside({})


def cases(**draws: Draw) -> Callable[[Callable[..., Iterable[Finding] | None]], Callable[..., None]]:
    """Like Hypothesis's ``given``, for inputs that depend on the model. The check must take ``judge``.

    Without any draws the check is its own one case, and a finding stores the call of the engine that failed.
    """

    def decorate(check: Callable[..., Iterable[Finding] | None]) -> Callable[..., None]:
        @functools.wraps(check)
        def run(**fixtures: Any) -> None:
            judge = fixtures["judge"]
            bound = functools.partial(check, **fixtures)
            run_cases(judge, Arguments(judge, check.__name__, bound, draws) if draws else OneCase(lambda _: bound()))

        signature = inspect.signature(check)
        rest = [parameter for name, parameter in signature.parameters.items() if name not in draws]
        run.__signature__ = signature.replace(parameters=rest)  # type: ignore[attr-defined]
        return run

    return decorate


class Arguments(CaseSpace):
    """A case has a value for each drawn argument of a check and, once it is shrunk, settings for the check's calls."""

    def __init__(self, judge: Judge, name: str, check: Callable[..., object], draws: dict[str, Draw]) -> None:
        self._subject = judge.subject
        self._check = check
        self._draws = draws
        self._inputs = judge.subject.inputs
        self._one_case = judge.evidence.one_case
        self._seed = f"{judge.subject.options.seed}/{name}/{judge.subject.target.dtype}"
        self._columns = {name: draw.fixed(self._inputs) for name, draw in draws.items()}
        self._strategies = {name: draw.strategy(self._inputs) for name, draw in draws.items() if draw.strategy}

    def fixed(self) -> list[Case]:
        """A case for each fixed value of the argument that has most. The values of the others repeat."""
        count = max(map(len, self._columns.values()))
        rows = [count - 1] if self._one_case else range(count)
        return _distinct({name: values[row % len(values)] for name, values in self._columns.items()} for row in rows)

    def drawn(self) -> list[Case]:
        if self._one_case or len(self._strategies) < len(self._draws):
            return []
        more = drawn(st.fixed_dictionaries(self._strategies), self._inputs.effort.draws, self._seed)
        return _distinct([*self.fixed(), *more])[len(self.fixed()) :]

    def takes(self, case: Case) -> bool:
        return case.keys() - {SETTINGS} == self._draws.keys() and are_simplifications(case.get(SETTINGS, {}))

    def fits(self, case: Case) -> bool:
        return all(
            _depth(case[name]) == _depth(values[0]) and tokens_fit(case[name], self._inputs)
            for name, values in self._columns.items()
        )

    def run(self, case: Case) -> None:
        try:
            with self._subject.recorder.simplifying(case.get(SETTINGS, {})):
                self._check(**{name: case[name] for name in self._draws})
        except Finding as finding:
            if remark := self._subject.plugin.remark(case, self._inputs.info):
                finding.remark(*remark)
            raise

    def shrink(self, finding: Finding, attempt: Attempt, budget: Budget) -> Finding | None:
        if not finding.input or not self.takes(finding.input):
            return None
        prompts = {}
        values = {}
        for name in self._draws:
            least = simplest(self._strategies[name]) if name in self._strategies else [0]
            if not isinstance(least, list):
                values[name] = least
            else:
                prompts[name] = len(least[0] if isinstance(least[0], list) else least)
        return smallest(finding, finding.input, attempt, lambda: self._inputs, prompts=prompts, values=values)


def _distinct(cases: Iterable[Case]) -> list[Case]:
    return [*{repr(sorted(case.items())): case for case in cases}.values()]


def _depth(value: object) -> int:
    """How deeply lists are nested: 0 for a number, 1 for a prompt and 2 for a batch."""
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0
