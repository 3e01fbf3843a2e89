"""Compare the metadata of a converted model with its original's."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

from inferdiff.checks import blame
from inferdiff.checks.evidence import Evidence
from inferdiff.checks.subject import Subject
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NotRun
from inferdiff.models import facts
from inferdiff.models.facts import IN_THE_LOGITS, Fact
from inferdiff.models.text import CheckpointText, Text

_BY_THE_ENGINE = "end-of-generation tokens"
_EARLY = "end token that is ordinary text"


def same_metadata(subject: Subject, evidence: Evidence) -> None:
    """Raises a finding if the candidate's files state a setting otherwise than the original's."""
    expected, actual = _facts_of_both(subject, evidence)
    rows = [facts.row(name, fact, actual[name]) for name, fact in expected.items() if name in actual]
    if not rows:
        raise NotRun("the two state no metadata that can be compared")
    evidence.details["metadata"] = rows
    evidence.cases = len(rows)
    evidence.record(Aspect.SETTINGS, Against.ORIGINAL, len(rows))
    if wrong := [row for row in rows if not row["same"]]:
        clauses = (
            f"{row['name']} is {row['converted']} ({row['field']}), and the original's is {row['original']}"
            for row in wrong
        )
        finding = Finding("metadata", f"The converted model's {'. Its '.join(clauses)}.")
        finding.diagnosis["tensor"] = wrong[0]["field"]
        mismatches = {row["name"]: (expected[row["name"]], actual[row["name"]]) for row in wrong}
        blame.of_metadata(finding, subject, mismatches)
        if facts.END_TOKENS in mismatches:
            _name_the_missed_ends(finding, subject.sources.text, subject.plugin.title, *mismatches[facts.END_TOKENS])
        raise finding
    evidence.summary = f"These settings equal the original's: {', '.join(str(row['name']) for row in rows)}."


def _facts_of_both(subject: Subject, evidence: Evidence) -> tuple[facts.Facts, facts.Facts]:
    """The original's facts and the candidate's, with those that only show when the two are read side by side."""
    sources = subject.sources
    original = sources.require_original()
    expected = sources.facts(original)
    actual = sources.facts(subject.candidate)
    pairs = subject.candidate.facts_beside(sources.text)
    if subject.candidate is sources.given:
        pairs |= subject.candidate.facts_beside_files(original.folder)
    for name, pair in pairs.items():
        expected[name], actual[name] = pair
    if facts.END_TOKENS not in expected:
        return expected, actual
    if "end_tokens" in subject.plugin.offers:
        try:  # the engine adds tokens that it knows by their text, so only it can say
            actual[facts.END_TOKENS] = Fact(frozenset(subject.tokenizer.info.end_tokens), _BY_THE_ENGINE)
        except NotRun as reason:
            evidence.note(f"The end tokens were not compared: {reason}.")
    if facts.END_TOKENS in actual and (early_ends := _early_ends(sources.text, expected, actual)):
        expected[_EARLY] = Fact(None, "")
        actual[_EARLY] = Fact(early_ends, actual[facts.END_TOKENS].field)
    return expected, actual


def _early_ends(text: Text, expected: facts.Facts, actual: facts.Facts) -> str:
    """The candidate's further end tokens that a reply may hold as text, in words.

    To stop at one more control token does no harm.
    """
    if not isinstance(text, CheckpointText):
        return ""
    ends = actual[facts.END_TOKENS]
    added = text.tokenizer.added_tokens_decoder
    named_eos = (expected[facts.EOS].value, *expected[facts.EOS].also) if facts.EOS in expected else ()
    further = ends.value - expected[facts.END_TOKENS].value - {*named_eos, None} - text.control_ids
    pieces = {token: text.decode([token]) for token in further if not (token in added and added[token].special)}
    if ends.field == _BY_THE_ENGINE:  # it knows some by their text, such as </s>, in any vocabulary
        pieces = {token: piece for token, piece in pieces.items() if not re.fullmatch(r"_?<.+>|\[.+]", piece)}
    return " and ".join(f"{token} ({piece!r})" for token, piece in sorted(pieces.items()) if piece)


def _name_the_missed_ends(finding: Finding, text: Text, engine: str, original: Fact, converted: Fact) -> None:
    missed = sorted(original.value - converted.value)
    named = " and ".join(f"{token} ({text.decode([token])!r})" for token in missed)
    ends = " or ".join(map(str, sorted(original.value)))
    finding.remark("end-token", f"The original ends at {ends}, and {engine} runs past {named}.")
    finding.details["missed_end_tokens"] = missed


def then_same_arithmetic(check: Callable[..., None]) -> Callable[..., None]:
    """Decorate a check so that it also fails on metadata that changes the logits.

    Rounded activations can hide a wrong RoPE base or norm epsilon from the logits, but the file states them.
    It is read once all cases have passed, so that a finding in the logits keeps its input and its size.
    """

    @functools.wraps(check)
    def run(**fixtures: Any) -> None:
        check(**fixtures)
        subject = fixtures["judge"].subject
        if any(name in IN_THE_LOGITS for name in subject.differences):
            same_metadata(subject, Evidence())

    return run
