"""From how a check ended to its result."""

from __future__ import annotations

import traceback
from typing import Any

from inferdiff.checks.evidence import Evidence
from inferdiff.core import tags
from inferdiff.core.compared import MIN_POSITIONS, counted
from inferdiff.core.errors import Finding, NotApplicable, NoTime, NotRun, Undecided, first_line
from inferdiff.core.results import INTERNAL_ERROR, INTERRUPTED, NO_TIME, NOT_APPLICABLE, UNDECIDED, Result
from inferdiff.core.words import plural


def result_of(
    identity: dict[str, Any], evidence: Evidence, error: BaseException | None, *, replayed: bool = False
) -> Result:
    """The result of a check that has raised ``error``, or returned. ``identity`` is what was known beforehand."""
    seen = identity | evidence.about | evidence.result_fields()
    # A finding stands, even if shrinking it was interrupted or failed.
    error = error if isinstance(error, Finding) else evidence.finding or error
    if isinstance(error, Finding):
        return Result(
            **seen,
            verdict=error.verdict,
            reason=error.reason,
            kind=error.kind,
            hint=error.hint,
            input=error.input,
            details=evidence.details
            | error.details
            | {"signs": sorted(error.tags | tags.of_the_causes(evidence.details))},
            request=error.origin.to_json() if error.origin else {},
            diagnosis=error.diagnosis,
        )
    if isinstance(error, KeyboardInterrupt):
        reason = "the run stopped during this check"
        return Result(**seen, verdict="not-run", reason=reason, kind=INTERRUPTED, details=evidence.details)
    if isinstance(error, Undecided):
        return Result(**seen, verdict="not-run", reason=str(error), kind=UNDECIDED, details=evidence.details)
    if isinstance(error, NotRun):
        return Result(**identity, verdict="not-run", reason=str(error), kind=_kind_of(error))
    if error is not None:
        return Result(
            **identity,
            verdict="not-run",
            reason=f"a fault in inferdiff, not in the engine: {first_line(error)}",
            kind=INTERNAL_ERROR,
            details={"traceback": "".join(traceback.format_exception(error, limit=-8))},
        )
    seen["details"] = evidence.details
    if evidence.incomplete:
        return Result(**seen, verdict="not-run", reason=evidence.incomplete)
    if not evidence.is_enough(1 if replayed else MIN_POSITIONS):  # a replay asks only about its one input
        reason = f"too little evidence: {plural(evidence.positions, 'position')} compared, {MIN_POSITIONS} needed"
        return Result(**seen, verdict="not-run", reason=reason if evidence.compared else "nothing was compared")
    return Result(**seen, verdict="pass", reason=evidence.summary or _counts(evidence, seen["cases"]))


def _kind_of(reason: NotRun) -> str | None:
    if isinstance(reason, NotApplicable):
        return NOT_APPLICABLE
    return NO_TIME if isinstance(reason, NoTime) else None


def _counts(evidence: Evidence, cases: int) -> str:
    counts = " and ".join(counted(count, what) for (what, _), count in evidence.compared.items())
    reason = f"{counts} in {plural(cases, 'case')} agree."
    return f"{reason} {evidence.what_would_show}" if evidence.visible_errors else reason
