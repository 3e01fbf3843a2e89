"""Which part of a quantized model its findings speak against: the runtime, the weights or the metadata."""

from __future__ import annotations

from collections.abc import Sequence

from inferdiff.core import signs
from inferdiff.core.results import Result

RUNTIME, WEIGHTS, METADATA = "runtime", "weights", "metadata"
_CHECKS = {
    RUNTIME: ("quantization/runtime_", "decoding/", "attention/"),
    WEIGHTS: ("quantization/weights_",),
    METADATA: ("conversion/",),
}
"""The first of each must have passed for the part to be right."""


def verdicts(results: Sequence[Result]) -> dict[str, str]:
    """Of one model in one engine. A part whose own check failed by another part's fault is "not judged"."""
    fields = {result.diagnosis.get("tensor") for result in results if result.kind == "metadata"} - {None}
    blamed = {_blamed(result, fields) for result in results if result.is_finding}
    found = {}
    for part, (own, *_) in _CHECKS.items():
        ran = [result for result in results if result.name.startswith(own) and result.verdict != "not-run"]
        unblamed = "not judged" if any(result.is_finding for result in ran) else "right" if ran else "not checked"
        found[part] = "bug" if part in blamed else unblamed
    return found


def _blamed(finding: Result, wrong_fields: set[str | None]) -> str | None:
    if not finding.signs & signs.OF_THE_FEATURE:
        tensor = finding.diagnosis.get("tensor")
        if finding.kind == "metadata" or signs.WRONG_METADATA in finding.signs or tensor in wrong_fields:
            return METADATA
        if tensor:
            return WEIGHTS
    return next((part for part, starts in _CHECKS.items() if finding.name.startswith(starts)), None)
