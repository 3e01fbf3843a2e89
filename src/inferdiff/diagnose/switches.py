"""Which features of a server a finding needs, found by starting the server again without each."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from inferdiff.checks.case_space import Case
from inferdiff.core.budget import Budget
from inferdiff.core.errors import IN_THE_SCORES, Finding, NotRun
from inferdiff.engines.mixins import StartsServer

if TYPE_CHECKING:
    from inferdiff.checks.subject import Subject

Again = Callable[[Case], list[Finding] | None]
"""Gives the findings of a case, or ``None`` if it reaches no verdict."""


def needed(subject: Subject, finding: Finding, again: Again, budget: Budget) -> dict[str, Any]:
    """The ``features`` without which the finding goes away, and a sentence on what it ``needs``.

    One start of a server outlasts the usual budget, so only a budget that the user names limits this.
    """
    if not finding.input or not (finding.kind in IN_THE_SCORES or finding.verdict == "crashed"):
        return {}
    switches = subject.plugin.take_switches() if isinstance(subject.plugin, StartsServer) else {}
    if not switches:
        return {}
    *features, (_, start_with_all) = switches.items()
    shows_without: dict[str, bool | None] = {}
    for name, start in features:
        if subject.options.diagnose is not None and not budget.allows():
            break
        try:
            start()
            findings = again(finding.input)
        except NotRun:
            findings = None
        shows_without[name] = None if findings is None else bool(findings)
    if not shows_without:
        return {}
    start_with_all()
    if again(finding.input):
        needed_features = [name for name, shows in shows_without.items() if shows is False]
        sentences = _sentences(shows_without)
    else:
        needed_features = []
        sentences = ["It does not show on a server that has just started, so it needs earlier requests."]
    if earlier := finding.diagnosis.get("needs"):
        sentences.insert(0, earlier)
    return {"features": needed_features, "needs": " ".join(sentences)}


def _sentences(shows_without: Mapping[str, bool | None]) -> list[str]:
    sentences = []
    if names := [name for name, shows in shows_without.items() if shows is False]:
        sentences.append(f"It goes away in a server without {' or without '.join(names)}.")
    if names := [name for name, shows in shows_without.items() if shows is True]:
        sentences.append(f"It also shows in a server without {' and without '.join(names)}.")
    if names := [name for name, shows in shows_without.items() if shows is None]:
        sentences.append(f"The check gives no verdict without {' or '.join(names)}.")
    return sentences
