"""The assertion for a finding under a constraint of Outlines."""

from __future__ import annotations

from inferdiff.core.calls import FirstBanned
from inferdiff.core.calls.constrained import OutlinesCall
from inferdiff.core.errors import Finding
from inferdiff.engines.scripts import Assertion, NeedsInferdiff


def assertion(call: OutlinesCall, finding: Finding) -> Assertion:
    if isinstance(call, FirstBanned):
        return Assertion("nothing_banned")
    if finding.kind == "mask":
        return Assertion("honest_mask", fits_any_model=True)
    if finding.kind == "constraint":
        return Assertion("satisfies", fits_any_model=True)
    raise NeedsInferdiff("its check gives no expected output")
