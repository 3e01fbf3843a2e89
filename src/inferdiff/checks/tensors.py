"""Compare a candidate's unquantized tensors with its original's. Prompts reach only some rows and some experts."""

from __future__ import annotations

from inferdiff.checks.evidence import Evidence
from inferdiff.checks.sources import Sources
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NotApplicable, NotRun
from inferdiff.core.words import plural, some
from inferdiff.models import facts
from inferdiff.models.artifact import Artifact


def same_tensors(sources: Sources, candidate: Artifact, evidence: Evidence) -> None:
    original = sources.require_original_weights()
    if sources.merged_adapter and not sources.given.as_checkpoint():
        raise NotApplicable("a merge rounds its sums in a way that a converted file does not record")
    if facts.VOCABULARY in sources.differences(candidate) or sources.trimmed_vocabulary(candidate):
        raise NotRun("the two vocabularies differ in size")
    is_same = dict(sources.given.compare_tensors(original))
    if not is_same:
        raise NotApplicable("the candidate has no unquantized tensors that inferdiff can read")
    evidence.cases = len(is_same)
    evidence.record(Aspect.WEIGHTS, Against.ORIGINAL, len(is_same))
    expected = "the original's with the adapter merged in" if sources.merged_adapter else "the original's"
    if wrong := [name for name, same in is_same.items() if not same]:
        count = f"{len(wrong):,} of {plural(len(is_same), 'tensor')}"
        finding = Finding("tensors", f"{count} are not {expected}: {some(wrong)}.")
        finding.hint = "The fault is in the candidate's files, not in the engine."
        finding.diagnosis["tensor"] = wrong[0]
        raise finding
    evidence.summary = f"{plural(len(is_same), 'tensor')} are {expected}, up to the dtype that they are stored in."
