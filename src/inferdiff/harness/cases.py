"""Run a check on its fixed cases and on drawn ones, and shrink the first that fails."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import hypothesis
from hypothesis import strategies as st

from inferdiff.errors import HANG, KILLED, Finding, NotApplicable, NotRun, UsageError
from inferdiff.harness.draws import Draw

if TYPE_CHECKING:
    from inferdiff.harness.judging import Judge

Case = dict[str, Any]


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


class _Failed(Exception):
    """Tells Hypothesis that a case fails. All findings of a check count as one failure."""


class _Search:
    def __init__(self, name: str, check: Callable[[Case], None], draws: dict[str, Draw], judge: Judge) -> None:
        self._seed = f"{judge.subject.options.seed}/{name}/{judge.subject.target.dtype}"
        self._check = check
        self._draws = draws
        self._inputs = judge.subject.inputs
        self._replay = judge.subject.options.replay
        self._evidence = judge.evidence
        self._failed: dict[str, bool] = {}
        self._refusals: list[NotRun] = []
        self._shrinks_left = 0 if judge.subject.options.diagnose == 0 else self._inputs.effort.shrinks

    def run(self) -> None:
        if self._replay is not None:
            if self._replay.keys() != self._draws.keys():
                raise UsageError(f"The stored input has {sorted(self._replay)}; the check takes {sorted(self._draws)}.")
            self._fails(self._replay)
        else:
            earlier = [case for case in self._evidence.earlier if self._fits(case)]
            failed = sum(map(self._replays, earlier)) > 0
            columns = {name: draw.fixed(self._inputs) for name, draw in self._draws.items()}
            rows = range(max(map(len, columns.values())))
            fixed = ({name: values[row % len(values)] for name, values in columns.items()} for row in rows)
            # A drawn failure can be shrunk and a fixed one cannot, so after one, look for the other.
            failed = failed or any(map(self._fails, fixed))
            count = self._shrinks_left if failed else self._inputs.effort.draws
            # The fixed cases are what a check is for. If all were refused, it must not pass on some trivial draw.
            if self._evidence.cases:
                self._draw(count)
        if self._evidence.finding:
            raise self._evidence.finding
        if not self._evidence.cases:
            raise self._refusals[0]
        for reason in dict.fromkeys(map(str, self._refusals)):
            count = sum(str(refusal) == reason for refusal in self._refusals)
            self._evidence.note(f"{count} of {len(self._failed)} cases did not run: {reason}.")

    def _fits(self, case: Case) -> bool:
        def fits(value: Any) -> bool:
            if not isinstance(value, list):
                return True
            if value and all(isinstance(each, list) for each in value):
                return all(map(fits, value))
            known = all(isinstance(each, int) and 0 <= each < self._inputs.vocabulary for each in value)
            return known and 0 < len(value) <= self._inputs.context - self._inputs.new_tokens

        return case.keys() == self._draws.keys() and all(map(fits, case.values()))

    def _replays(self, case: Case) -> bool:
        before, failed = self._evidence.cases, self._fails(case)
        if self._evidence.cases > before:
            self._evidence.details.setdefault("replayed", []).append(case)
        return failed

    def _draw(self, count: int) -> None:
        strategies = {name: draw.strategy(self._inputs) for name, draw in self._draws.items() if draw.strategy}
        if not count or len(strategies) < len(self._draws):
            return

        @hypothesis.seed(self._seed)
        @hypothesis.settings(
            max_examples=count,
            deadline=None,
            database=None,
            derandomize=False,
            phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
            suppress_health_check=list(hypothesis.HealthCheck),
            report_multiple_bugs=False,
            verbosity=hypothesis.Verbosity.quiet,
        )
        @hypothesis.given(st.fixed_dictionaries(strategies))
        def holds(case: Case) -> None:
            if self._fails(case):
                raise _Failed

        with contextlib.suppress(_Failed):
            holds()

    def _fails(self, case: Case) -> bool:
        """Each case runs once, so Hypothesis sees no flakiness even from an engine that is flaky."""
        key = json.dumps(case, sort_keys=True)
        if key not in self._failed:
            if known := self._evidence.finding:
                if not self._shrinks_left or (known.input is not None and _size(case) > 2 * _size(known.input) + 8):
                    return False
                self._shrinks_left -= 1
            self._failed[key] = self._try(case)
        return self._failed[key]

    def _try(self, case: Case) -> bool:
        known = self._evidence.finding
        try:
            with self._evidence.case():
                self._check(case)
        except NotApplicable:
            raise
        except NotRun as refusal:
            self._refusals.append(type(refusal)(str(refusal)))
        except Finding as finding:
            if known and known.verdict != finding.verdict:
                return False  # another fault: shrinking must not wander from a wrong result to a crash
            finding.input = case
            if finding.kind in (HANG, KILLED) or self._evidence.accepts(finding):
                self._shrinks_left = 0
            if known is None or _size(case) <= _size(known.input):
                self._evidence.finding = finding
            return True
        return False


def _size(value: Any) -> float:
    """Orders cases: fewer tokens first, then smaller settings."""
    if isinstance(value, dict):
        return sum(abs(each) / 100 if isinstance(each, int | float) else _size(each) for each in value.values())
    return sum(map(_size, value)) if isinstance(value, list) else 1
