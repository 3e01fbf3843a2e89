"""The matrix of models and checks, and what the page shows when a cell is opened."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from markupsafe import Markup

from inferdiff.core.results import NOT_APPLICABLE, Result
from inferdiff.core.words import plural
from inferdiff.report import batch, markup, tables
from inferdiff.report.attachments import Attachments
from inferdiff.report.causes import Group
from inferdiff.report.devices import device_label
from inferdiff.report.history import Status, run_name
from inferdiff.report.launch import commands_of
from inferdiff.report.repro import command
from inferdiff.report.summary import Summary
from inferdiff.report.terminal import known_issue, location

LOOKS = {
    "diverged": ("\u2260", "diverged"),
    "crashed": ("\u2715", "crashed"),
    "accepted": ("\u25cb", "accepted"),
    "not-run": ("?", "not run"),
    "pass": ("\u2713", "pass"),
    "n-a": ("\u2013", "does not apply"),
}
"""A cell's class, with its sign and its word. Of several results in one cell, the one that comes first here shows."""
_CELLS = 6000
"""How many cells are shown at first. Those of later rows wait as text, which costs a browser nothing."""
_ACROSS = 6
"""Up to this many targets stand side by side, with the checks down."""
_GENERATIONS = 50_000
"""How many generated texts the cells hold in all."""
_TEXT = 2_500_000
"""How many characters of generated text the cells share."""


class Target(NamedTuple):
    model: str
    reference: str | None
    engine: str
    device: str
    dtype: str


class Matrix:
    """One cell for each target and check. It is ``wide`` if the targets go down, and the checks across."""

    def __init__(self, summary: Summary, entries: Sequence[Group], files: Attachments, *, merged: bool) -> None:
        """``entries`` are the findings that have a place in the page."""
        self._summary = summary
        self._files = files
        self._merged = merged
        self._entries = {id(result): group for group in entries for result in group.results}
        self._numbers: dict[tuple[Target, str], int] = {}
        self._results: list[Result] = []
        self.promises: dict[str, str] = {}
        for result in summary.results:
            target = Target(result.model, result.reference, result.engine, device_label(result), result.dtype)
            number = self._numbers.setdefault((target, result.name), len(self._results))
            if number == len(self._results):
                self._results.append(result)
            else:
                self._results[number] = min(self._results[number], result, key=_precedence)
            self.promises[result.name] = self.promises.get(result.name) or result.promise
        self.looks = Counter(map(look, self._results))
        ran = {result.name for result in self._results if result.verdict != "not-run"}
        self.idle = self.promises.keys() - ran if ran else set()
        """Checks that ran nowhere. They are folded away until a filter asks for them."""
        self.targets = list(dict.fromkeys(target for target, _ in self._numbers))
        self.wide = len(self.targets) > _ACROSS
        if self.wide:
            red = {result.model for group in summary.red for result in group.results}
            accepted = {result.model for group in summary.accepted for result in group.results}
            rank = dict.fromkeys(accepted, 1) | dict.fromkeys(red, 0)
            self.targets.sort(key=lambda target: (rank.get(target.model, 2), target.model))
        suites = list(dict.fromkeys(name.partition("/")[0] for name in self.promises))
        self.checks = sorted(self.promises, key=lambda name: suites.index(name.partition("/")[0]))
        self.rows = len(self.checks)
        """How many rows are shown at first."""
        if self.wide:
            budget = _CELLS if len(self._results) < 2 * _CELLS else _CELLS // 3
            self.rows = max(10, budget // (len(self.checks) - len(self.idle)))
        facets = {"suite": suites}
        for name in ("engine", "device", "dtype"):
            facets[name] = list(dict.fromkeys(getattr(target, name) for target in self.targets))
        self.facets = {name: list(filter(None, values)) for name, values in facets.items() if len(values) > 1}
        """What the page can filter by, with the values of each."""

    def label(self, target: Target) -> list[str]:
        """What tells a target from the others, the most telling part first."""
        parts = []
        if self.wide or any(other.model != target.model for other in self.targets):
            parts.append(target.model)
        parts += [getattr(target, name) for name in ("engine", "device") if name in self.facets]
        parts = list(filter(None, parts))
        if "dtype" in self.facets or not parts:
            parts.append("any dtype" if target.dtype == "any" else target.dtype)
        return parts

    def row_of_target(self, target: Target) -> Markup:
        return Markup("".join(self._cell(target, check) for check in self.checks))

    def row_of_check(self, check: str) -> Markup:
        return Markup("".join(self._cell(target, check) for target in self.targets))

    def stored(self) -> dict[str, Any]:
        """Every cell's facts, for page.js."""
        generations = max(1, min(8, _GENERATIONS // len(self._results)))
        longest = max(48, _TEXT // len(self._results))
        cells = [self._facts(result, generations, longest) for result in self._results]
        return {"promises": self.promises, "cells": cells}

    def _cell(self, target: Target, check: str) -> str:
        """A cell's HTML.

        It holds no text of the user's, no apostrophe and in a wide row no entity, so it can stand in an attribute.
        """
        number = self._numbers.get((target, check))
        if number is None:
            return "<td></td>"
        result = self._results[number]
        style = look(result)
        sign, word = LOOKS[style]
        change = self._summary.history.changes.get(result.key) if result.is_finding else None
        is_new = change is not None and change.status == Status.NEW
        if self.wide:
            shown = sign
        else:
            shown = f"<b>{result.verdict}, accepted</b>" if style == "accepted" else f"<b>{word}</b>"
            if result.verdict == "pass" and result.largest_multiple is not None:
                shown += f" <small>{markup.multiple(result.largest_multiple)}&times;</small>"
            if is_new:
                shown += " <small>new</small>"
        if group := self._entries.get(id(result)):
            lead = " data-lead" if result is group.lead else ""  # an entry shows only its lead in full
            shown = f'<a href="#{group.anchor}" tabindex="-1"{lead}>{shown}</a>'
        classes = f"{style} new" if is_new else style
        return f'<td class="{classes}" data-n="{number}">{shown}</td>'

    def _facts(self, result: Result, generations: int, longest: int) -> list[Any]:
        facts = {
            "Run": self._merged and run_name(result),
            **(_of_a_finding(result) if result.is_finding else _sizes(result)),
            "Caveat": result.details.get("caveat"),
            "Compared": result.cases and f"cases: {result.cases:,}; positions: {result.positions:,}",
            "What ran": "; ".join(result.paths),
            "Notes": " ".join(result.notes),
            "Traceback": result.details.get("traceback"),
        }
        texts = [
            [
                generation["prompt"][-longest:],
                generation["text"][:longest],
                generation["width"],
                markup.number(generation["score"], ".4f"),
                ", ".join(generation["repetition"]["flags"]),
            ]
            for generation in tables.flagged_first(result)[:generations]
        ]
        where = " \u00b7 ".join(filter(None, (result.model, result.engine_release, device_label(result), result.dtype)))
        shown = {name: value for name, value in facts.items() if value}
        return [result.name, where, result.verdict, result.reason, shown, texts, self._files.of(result)]


def _of_a_finding(result: Result) -> dict[str, Any]:
    """A finding's facts. They leave out its ``multiples``, which are of all that was compared before shrinking."""
    details = result.details
    inputs = []
    for row in batch.rows(result):
        label = f"{row.label}, the wrong one" if row.wrong else row.label
        inputs.append(f"{label} ({plural(row.length, 'token')}): {row.text or row.ids}")
    return {
        "Likely cause": result.hint,
        "Explanation": known_issue(result),
        "When it shows": result.diagnosis.get("needs"),
        **commands_of(result),
        "Where": location(result),
        "Call": details.get("call"),
        "Batch": "\n".join(inputs),
        **{name.capitalize(): details.get(name) for name in ("prompt", "output", "expected")},
        "Reproduce": result.repro and command(result),
    }


def _sizes(result: Result) -> dict[str, Any]:
    multiples = (f"{kind} {'not finite' if size is None else size}" for kind, size in result.multiples.items())
    return {
        "Multiples of the floor": ", ".join(multiples),
        "Visible at most positions": result.sensitivity and f"{result.sensitivity:.2g}",
    }


def _precedence(result: Result) -> int:
    return list(LOOKS).index(look(result))


def look(result: Result) -> str:
    """The key of ``LOOKS`` that a result's cell gets."""
    if result.is_finding:
        return "accepted" if result.accepted else result.verdict
    return "n-a" if result.kind == NOT_APPLICABLE else result.verdict
