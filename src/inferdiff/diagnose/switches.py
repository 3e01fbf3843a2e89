"""Which features of a server a finding needs, found by starting the server again without each."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from inferdiff.checks.case_space import Case
from inferdiff.core.budget import Budget
from inferdiff.core.errors import IN_THE_SCORES, Finding, NotRun

if TYPE_CHECKING:
    from inferdiff.checks.subject import Subject

Again = Callable[[Case], list[Finding] | None]
"""Gives the findings of a case, or ``None`` if it reaches no verdict."""


def needed(subject: Subject, finding: Finding, again: Again, budget: Budget) -> dict[str, Any]:
    """One start outlasts the usual budget, so only a budget that the user names limits this."""
    if not finding.input or not (finding.kind in IN_THE_SCORES or finding.verdict == "crashed"):
        return {}
    if not (switches := subject.plugin.take_switches()):
        return {}
    *features, (_, with_all) = switches.items()
    case, shows = finding.input, dict[str, bool | None]()
    for name, start in features:
        if subject.options.diagnose is not None and not budget.allows():
            break
        try:
            start()
            found = again(case)
        except NotRun:
            found = None
        shows[name] = None if found is None else bool(found)
    if not shows:
        return {}
    with_all()
    if not again(case):
        said = ["It does not show on a server that has just started, so it needs earlier requests."]
        needs = []
    else:
        needs, idle, unknown = ([name for name in shows if shows[name] is value] for value in (False, True, None))
        said = [f"It goes away in a server without {' or without '.join(needs)}."] * bool(needs)
        said += [f"It also shows in a server without {' and without '.join(idle)}."] * bool(idle)
        said += [f"The check gives no verdict without {' or '.join(unknown)}."] * bool(unknown)
    return {"features": needs, "needs": " ".join(filter(None, [finding.diagnosis.get("needs"), *said]))}
