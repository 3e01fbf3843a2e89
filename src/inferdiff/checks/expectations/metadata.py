"""The script for a converted file whose metadata differ from its original's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from inferdiff.checks.subject import Subject
from inferdiff.engines.scripts import Assertion, NeedsInferdiff, Script, Steps
from inferdiff.models import facts

_DEFAULT_ROPE_BASE = 1e4


def steps(rows: Sequence[Mapping[str, Any]] | None, subject: Subject, script: Script) -> Steps:
    """``rows`` are the table of the finding, if it has one."""
    sources = subject.sources
    original = sources.facts(sources.require_original())
    stated = sources.facts(subject.candidate)
    wrong_facts = [row["name"] for row in rows if not row["same"]] if rows else subject.differences
    right_values = {}
    for name in wrong_facts:
        field = script.field_of(name, stated[name].field, subject.candidate) if name in stated else None
        if field is None:
            raise NeedsInferdiff("the difference is in no single field of the file")
        right_values[field] = _right_values(name, original[name])
    if not right_values:
        raise NeedsInferdiff("the difference is in no single field of the file")
    return Steps("metadata", {}, Assertion("fields", {"fields": right_values}), setup=None)


def _right_values(name: str, fact: facts.Fact) -> list[Any]:
    """Each value of a field that means what the original's config says. ``None`` is a field that is not set."""
    values = [fact.value, *fact.also]
    if name == facts.ROPE_BASE and fact.value == _DEFAULT_ROPE_BASE:
        values.append(None)
    if name == facts.WINDOW and None in values:
        values.append(0)
    return values
