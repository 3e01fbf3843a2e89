"""Run a check on its fixed cases and on drawn ones, and diagnose the first that fails."""

from __future__ import annotations

import functools
import inspect
import json
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import hypothesis
from hypothesis import strategies as st

from inferdiff.core.errors import Finding, NotApplicable, NotRun, UsageError
from inferdiff.diagnose.diagnosis import Diagnosis
from inferdiff.diagnose.shrinking import SETTINGS, Case, are_simplifications
from inferdiff.diagnose.trials import Check, keep, run_case, run_earlier, tokens_fit
from inferdiff.inputs.draws import Draw, drawing_only

if TYPE_CHECKING:
    from inferdiff.checks.subject import Judge


def cases(**draws: Draw) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Like Hypothesis's ``given``, for inputs that depend on the model. The check must take ``judge``."""

    def decorate(check: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(check)
        def run(**fixtures: Any) -> None:
            _Search(check.__name__, lambda case: check(**fixtures, **case), draws, fixtures["judge"]).run()

        signature = inspect.signature(check)
        rest = [parameter for name, parameter in signature.parameters.items() if name not in draws]
        run.__signature__ = signature.replace(parameters=rest)  # type: ignore[attr-defined]
        return run

    return decorate


class _Search:
    def __init__(self, name: str, check: Check, draws: dict[str, Draw], judge: Judge) -> None:
        self._seed = f"{judge.subject.options.seed}/{name}/{judge.subject.target.dtype}"
        self._check = check
        self._draws = draws
        self._judge = judge
        self._inputs = judge.subject.inputs
        self._evidence = judge.evidence
        self._tried: set[str] = set()
        self._refusals: list[NotRun] = []
        self._seconds = 0.0
        """What the failing case took."""

    def run(self) -> None:
        if (replay := self._judge.subject.options.replay) is not None:
            if not self._takes(replay):
                raise UsageError(f"The stored input has {sorted(replay)}; the check takes {sorted(self._draws)}.")
            self._fails(replay)
        else:
            run_earlier(self._judge, self._check, self._fits)
            columns = {name: draw.fixed(self._inputs) for name, draw in self._draws.items()}
            rows = range(max(map(len, columns.values())))[-1 if self._evidence.one_case else 0 :]
            fixed = ({name: values[row % len(values)] for name, values in columns.items()} for row in rows)
            # The fixed cases are what a check is for. If all were refused, it must not pass on some trivial draw.
            if not any(map(self._fails, fixed)) and self._evidence.cases and not self._ends(self._evidence.finding):
                self._draw(0 if self._evidence.one_case else self._inputs.effort.draws)
        if finding := self._evidence.finding:
            raise Diagnosis(self._judge, finding, self._seconds).run(self._check, finding.input, self._least)
        if not self._evidence.cases:
            raise self._refusals[0]
        for reason in dict.fromkeys(map(str, self._refusals)):
            count = sum(str(refusal) == reason for refusal in self._refusals)
            self._evidence.note(f"{count} of {len(self._tried)} cases did not run: {reason}.")

    def _takes(self, case: Case) -> bool:
        return case.keys() - {SETTINGS} == self._draws.keys() and are_simplifications(case.get(SETTINGS, {}))

    def _fits(self, case: Case) -> bool:
        return self._takes(case) and all(
            _depth(case[name]) == _depth(draw.fixed(self._inputs)[0]) and tokens_fit(case[name], self._inputs)
            for name, draw in self._draws.items()
        )

    def _least(self) -> Case:
        """The simplest value of each argument. Those without a strategy are prompts."""
        first = _settings(1)
        return {
            name: hypothesis.find(draw.strategy(self._inputs), lambda _: True, settings=first) if draw.strategy else [0]
            for name, draw in self._draws.items()
        }

    def _draw(self, count: int) -> None:
        strategies = {name: draw.strategy(self._inputs) for name, draw in self._draws.items() if draw.strategy}
        if not count or len(strategies) < len(self._draws):
            return

        @hypothesis.seed(self._seed)
        @_settings(count)
        @hypothesis.given(st.fixed_dictionaries(strategies))
        def holds(case: Case) -> None:
            if not self._ends(self._evidence.finding):
                self._fails(case)

        holds()

    def _fails(self, case: Case) -> bool:
        if (key := json.dumps(case, sort_keys=True)) in self._tried:
            return False
        self._tried.add(key)
        start = time.monotonic()
        try:
            with self._evidence.case():
                run_case(self._judge, self._check, case)
        except NotApplicable:
            raise
        except NotRun as refusal:
            self._refusals.append(type(refusal)(str(refusal)))
        except Finding as finding:
            if keep(self._evidence, finding):
                self._seconds = time.monotonic() - start
            return self._ends(finding)
        return False

    def _ends(self, finding: Finding | None) -> bool:
        """The nightly search goes on past a divergence that the user has accepted. Crashes cost too much for that."""
        if finding and finding.verdict == "diverged" and self._judge.subject.options.profile == "nightly":
            return not self._evidence.accepts(finding)
        return finding is not None


def _depth(value: object) -> int:
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def _settings(count: int) -> hypothesis.settings:
    return drawing_only(count, verbosity=hypothesis.Verbosity.quiet)
