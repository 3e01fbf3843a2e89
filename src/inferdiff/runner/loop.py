"""The one loop over a check's cases. It gives every suite replay, earlier inputs, acceptance and a budget."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from inferdiff.checks.case_space import Case, CaseSpace
from inferdiff.checks.evidence import Evidence
from inferdiff.core.budget import Budget, OutOfTime, budget_for
from inferdiff.core.calls import TokenCall
from inferdiff.core.deferral import FOR_SHRINKING, Deferral
from inferdiff.core.errors import FATAL, Finding, NotApplicable, NoTime, NotRun, Postponed, Undecided, UsageError
from inferdiff.core.options import Options
from inferdiff.core.questions import REFUSED
from inferdiff.core.tape import Tape
from inferdiff.core.time_limit import NO_TIME_LEFT

__tracebackhide__ = True  # an error of assert_agree's candidate passes through

_FOR_LATER = 0.4
"""The share of the budget that shrinking leaves to the steps that localise a failing call."""


class CaseLoop:
    def __init__(
        self,
        evidence: Evidence,
        space: CaseSpace,
        *others: CaseSpace,
        deferral: Deferral | None = None,
        tape: Tape | None = None,
    ) -> None:
        """``others`` take the stored inputs, and shrink the findings, that the check's own space does not."""
        self._deferral = deferral or Deferral()
        self._tape = tape
        self._evidence = evidence
        self._space = space
        self._spaces = (space, *others)
        self.refusals: list[NotRun] = []
        self._verdicts = 0
        """How many cases have reached a verdict."""
        self._fatal = False
        self._seconds = 0.0
        """What the case of the evidence's finding took."""

    def run(self, options: Options, parameters: int, diagnose: Callable[..., None]) -> None:
        """Raises the check's finding. ``diagnose`` takes a way to shrink it, a budget, and its case's seconds."""
        evidence = self._evidence
        self.search(options.replay)
        if self.refusals:
            evidence.details[REFUSED] = {"count": len(self.refusals), "reason": str(self.refusals[0]).rstrip(".")}
        if finding := evidence.finding:
            budget = budget_for(options, parameters, evidence.time_limit.cutoff - time.time())
            self._deferral.found(is_fatal=self._fatal, is_red=evidence.is_red)
            is_certain = not self._deferral.must_wait
            is_known = evidence.accepts(finding) or evidence.repeats(finding)
            if budget.seconds and is_certain and not self._fatal and not is_known:
                diagnose(lambda same: self._shrunk(finding, same, budget), budget, self._seconds)
            if note := budget.note():
                evidence.note(note)
            raise evidence.finding
        if self.refusals and not self._verdicts:
            raise self.refusals[0]
        for reason, count in Counter(map(str, self.refusals)).items():
            evidence.note(f"{count} of {self._verdicts + len(self.refusals)} cases did not run: {reason}.")

    def search(self, replay: Case | None = None) -> None:
        """Leaves the finding in the evidence, where it survives Ctrl-C. Without a stored input, all cases run."""
        evidence = self._evidence
        space = self._space
        if replay and not self._space_of(replay):
            raise UsageError(f"The stored input, which has {sorted(replay)}, is not one that this check takes.")
        self._run_earlier()
        ended = self._fatal or self._run_all([replay] if replay else space.fixed())
        # If all fixed cases were refused, the check must not pass on some trivial draw.
        may_draw = not replay and not ended and self._verdicts and not self._ends(evidence.finding)
        if may_draw and not evidence.time_limit.is_short():
            self._run_all(self._tape.drawn(space.drawn) if self._tape else space.drawn())
        if self._verdicts and not self._fatal and not evidence.is_red:
            try:
                space.conclude()
            except Finding as finding:
                self._keep(finding, time.monotonic())

    def _run_earlier(self) -> None:
        """Try the inputs that failed in earlier runs. They can give a finding, but add nothing to a pass."""
        for case in self._evidence.earlier:
            space = self._space_of(case)
            if self._fatal or space is None or not space.fits(case):
                continue
            start = time.monotonic()
            findings = self.aside(case)
            if findings is not None:
                self._evidence.details.setdefault("replayed", []).append(case)
                for finding in findings:
                    self._keep(finding, start)

    def _run_all(self, cases: Iterable[Case]) -> bool:
        """Run the cases until one ends the search. Returns whether one did."""
        return any(self._run_one(case) for case in cases)

    def _run_one(self, case: Case) -> bool:
        """Run a case, and return whether it ends the search.

        A case counts, with its records, only if it reaches a verdict. It may count its own parts instead.
        """
        evidence = self._evidence
        start = time.monotonic()
        last = None
        cases = evidence.cases
        compared = evidence.compared.copy()
        if self._verdicts and evidence.is_enough() and not self._space.is_survey and evidence.time_is_up():
            self.refusals.append(NoTime(NO_TIME_LEFT))
            return False
        try:
            for last in self._findings(case):
                self._keep(last, start)
        except Postponed:
            pass  # the further cases still ask for their passes
        except NotRun as refusal:
            if last is None:
                if isinstance(refusal, NotApplicable | Undecided) or self._space.is_survey:
                    raise
                self.refusals.append(type(refusal)(str(refusal)))  # without the frames that hold its arrays
                evidence.compared = compared
                return False
        self._verdicts += 1
        evidence.cases = max(evidence.cases, cases + 1)
        if evidence.is_enough():
            evidence.time_limit.enforce()
        return self._ends(last)

    def _ends(self, finding: Finding | None) -> bool:
        """Whether a finding ends the search.

        The search goes on past an accepted divergence, which must hide no other. Crashes cost too much for that.
        """
        if finding and finding.verdict == "diverged":
            return not (self._space.is_survey or self._evidence.accepts(finding))
        return finding is not None

    def _keep(self, finding: Finding, start: float) -> None:
        """The first finding is the check's, unless it is accepted and a later one is not."""
        evidence = self._evidence
        self._fatal |= finding.kind in FATAL
        if not evidence.finding or (evidence.accepts(evidence.finding) and not evidence.accepts(finding)):
            evidence.finding = finding
            self._seconds = time.monotonic() - start

    def _findings(self, case: Case) -> Iterator[Finding]:
        def stored(finding: Finding) -> Finding:
            finding.input = finding.input or case or None
            finding.details = self._evidence.details | finding.details
            return finding.with_traceback(None)

        try:
            for finding in (self._space_of(case) or self._space).run(case) or ():
                yield stored(finding)
                if self._ends(finding):
                    return
        except Finding as finding:
            yield stored(finding)

    def aside(self, case: Case) -> list[Finding] | None:
        """The findings of a case that leaves no mark on the evidence, or ``None`` if it reaches no verdict."""
        findings: list[Finding] = []
        with self._evidence.aside():
            try:
                findings.extend(self._findings(case))
            except NotRun:
                return findings or None
        return findings

    def _shrunk(self, finding: Finding, same: Callable[[Finding], bool], budget: Budget) -> Finding:
        is_localised = finding.origin is not None and isinstance(finding.origin.call, TokenCall)

        def attempt(case: Case) -> Finding | None:
            budget.check(keeping=_FOR_LATER if is_localised else 0.0)
            findings = self.aside(case) or ()
            if not findings and self._deferral.ends_a_search():
                raise OutOfTime
            if any(smaller.kind in FATAL for smaller in findings):
                budget.end()
            # An accepted finding in place of this one would turn the run green.
            red = (smaller for smaller in findings if not self._evidence.accepts(smaller))
            return next(filter(same, red), None)

        with self._deferral.within_rounds(FOR_SHRINKING):
            for space in self._spaces:
                if smallest := space.shrink(finding, attempt, budget):
                    return smallest
        return finding

    def takes(self, case: Case) -> bool:
        return self._space_of(case) is not None

    def _space_of(self, case: Case) -> CaseSpace | None:
        return next((space for space in self._spaces if space.takes(case)), None)
