"""What checks that judge whole replies share: how they count one, and the number of its choices."""

from __future__ import annotations

from inferdiff.checks.chat.turn import Turn
from inferdiff.checks.evidence import Evidence
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding
from inferdiff.core.words import plural


def record_reply(evidence: Evidence, promise: str, against: Against = Against.REQUEST) -> None:
    """Count one reply that has been held against a promise, whether it kept it or not."""
    evidence.cases += 1
    evidence.record(Aspect.REPLIES, against)
    evidence.summary = f"In {plural(evidence.cases, 'case')}, {promise}."


def require_all_choices(turn: Turn) -> None:
    """A request gets as many choices as it asks for."""
    asked = turn.call.settings.choices
    given = len(turn.response.choices)
    if given != asked:
        finding = Finding("choices", f"A request for {plural(asked, 'choice')} gets {given}, and no error.")
        raise turn.with_origin(finding, turn.probe("indexes", right=[list(range(asked))]))
