"""Make a failing case smaller, for as long as it shows the same fault."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

from inferdiff.core.errors import Finding
from inferdiff.core.requests import Request, every_setting

Case = dict[str, Any]
"""The arguments of a check."""
SETTINGS = "settings"
"""An optional key of a case: simpler values for settings of the check's calls, which the check does not draw."""

DEGENERATE = "The output is degenerate"

_CLEAR = 10.0
"""A shrunk finding stays this many times beyond its limit, or nearly as far as it was: it must show elsewhere too."""


def are_simplifications(settings: object) -> bool:
    """Whether a stored value of ``SETTINGS`` is one that shrinking gives."""
    known = every_setting()
    return isinstance(settings, dict) and all(
        name in known and known[name].shrinks_to(value) for name, value in settings.items()
    )


def same_fault(one: Finding, other: Finding) -> bool:
    alike = (symptom(one), one.cause) == (symptom(other), other.cause) and _is_padded(other) <= _is_padded(one)
    return alike and _excess(other) >= min(_CLEAR, 0.75 * _excess(one))


def _is_padded(finding: Finding) -> bool:
    origin = finding.origin
    if origin is None or origin.trace is None:
        return False
    return any(len(prompt) > len(origin.trace.prompt) for prompt in origin.call.arguments.get("prompts", ()))


def symptom(finding: Finding) -> object:
    """What is wrong. That includes the rule that was broken, or the line that raised an exception."""
    raised = finding.details.get("raised", {})
    return finding.verdict, finding.kind, finding.rule, raised.get("file"), raised.get("line")


def _excess(finding: Finding) -> float:
    measure = finding.measure
    return measure.multiple / measure.limit if measure and measure.multiple >= 0 else float("inf")


class Shrinker:
    def __init__(
        self,
        finding: Finding,
        case: Case,
        least: Mapping[str, Any],
        attempt: Callable[[Case], Finding | None],
        other_tokens: Callable[[int], list[int]],
    ) -> None:
        """``least`` has the simplest value of each argument. ``attempt`` gives a finding if the fault shows."""
        self.finding = self._first = finding
        self.case = case
        self._least = least
        self._attempt = attempt
        self._other_tokens = other_tokens
        self._tried: dict[str, Finding | None] = {}
        self._searched: set[object] = set()

    def run(self) -> None:
        """The best case so far stays in ``case`` if ``attempt`` raises an error."""
        for name in self._least:
            self._cut_long(name)
        before = None
        while before != self.case:
            before = self.case
            for name, value in self._settings.items():
                self._lower_count(name, value)
            for name in self._least:
                if _is_batch(self.case[name]):
                    self._drop_rows(name)
            for name in sorted(self._least, key=lambda name: isinstance(self.case[name], list)):
                self._simplify(name, self._least[name])
            self._drop_settings()
        self._keep_degenerate_output()

    def _keep_degenerate_output(self) -> None:
        """A loop takes more tokens than the fault does to show, and it may be what the user came with."""
        if "degenerate" in self._first.tags - self.finding.tags:
            longer = {name: value for name, value in self.case.get(SETTINGS, {}).items() if name != "new_tokens"}
            if (found := self._shows(self.case | {SETTINGS: longer})) and "degenerate" in found.tags:
                self._take(**{SETTINGS: longer})

    def _shows(self, case: Case) -> Finding | None:
        if (key := json.dumps(case, sort_keys=True)) not in self._tried:
            self._tried[key] = self._attempt(case)
        return self._tried[key]

    def _take(self, **changes: Any) -> bool:
        case = self.case | changes
        if case != self.case and (finding := self._shows(case)):
            self.case, self.finding = case, finding
            return True
        return False

    def _set(self, settings: Mapping[str, Any]) -> bool:
        return self._take(**{SETTINGS: {**self.case.get(SETTINGS, {}), **settings}})

    @property
    def _settings(self) -> dict[str, Any]:
        call: Request | None = self.finding.origin.call if self.finding.origin else None
        # An exhaustive search is only right at the width that its other settings call for.
        return {} if call is None or "allowed" in call.settings else call.settings

    def _cut_long(self, name: str) -> None:
        """Before all else, since on a long prompt a single try may use up the budget."""
        if isinstance(value := self.case[name], list):
            batch, count = _is_batch(value), 16
            while 4 * count <= max(map(len, value if batch else [value])):
                if self._take(**{name: [row[:count] for row in value] if batch else value[:count]}):
                    return
                count *= 2

    def _lower_count(self, name: str, count: int) -> None:
        origin = self.finding.origin
        least = origin.call.declared[name].least
        # Once a crash is fixed, its input must still get as far as a draft.
        if name == "new_tokens" and "draft" in self._settings and origin.row is None:
            least = self._settings.get("draft_tokens", 0) + 2
        if least and name not in self._least:
            self._lowest(name, least, count, lambda lower: self._set({name: lower}))

    def _drop_settings(self) -> None:
        """From the last, since a setting is declared after the one that it builds on."""
        for name in reversed(self._settings):
            call = self.finding.origin.call
            if name in call.settings and not (call.declared[name].least or call.declared[name].kept):
                self._set(call.dropping(name))

    def _drop_rows(self, name: str) -> None:
        rows = self.case[name]
        wrong = self.finding.origin.row if self.finding.origin else None
        if wrong is not None and wrong < len(rows):
            longest = max(range(len(rows)), key=lambda index: len(rows[index]))
            for kept in ([wrong], sorted({wrong, longest}), range(max(wrong, longest) + 1)):
                if self._take(**{name: [rows[index] for index in kept]}):
                    break
        for index in reversed(range(len(self.case[name]))):
            if len(rows := self.case[name]) > 1:
                self._take(**{name: rows[:index] + rows[index + 1 :]})

    def _simplify(self, name: str, least: Any) -> None:
        value = self.case[name]
        if _is_batch(value):
            for index in sorted(range(len(value)), key=lambda index: -len(value[index])):
                self._shorten_row(name, index, len(least[0]))
        elif isinstance(value, list):
            self._shorten(name, lambda: self.case[name], lambda tokens: {name: tokens}, min(len(least), 2))
        elif type(value) is int and type(least) is int:
            self._lowest(name, least, value, lambda count: self._take(**{name: count}))
        else:
            self._take(**{name: least})

    def _shorten_row(self, name: str, index: int, least: int) -> None:
        def put(tokens: list[int]) -> Case:
            return {name: [tokens if at == index else row for at, row in enumerate(self.case[name])]}

        self._shorten((name, index), lambda: self.case[name][index], put, least)

    def _shorten(
        self, what: object, get: Callable[[], list[int]], put: Callable[[list[int]], Case], least: int
    ) -> None:
        """Keep a start, then an end of it. If the tokens themselves matter, leave out what lies between them too."""
        whole = get()
        self._lowest(what, least, len(whole), lambda count: self._take(**put(whole[:count])))
        start = get()
        self._lowest(what, least, len(start), lambda count: self._take(**put(start[-count:])))
        if len(get()) <= max(least, 2) or self._shows(self.case | put(self._other_tokens(len(get())))):
            return
        size = len(get()) // 2
        while size:
            at = 1
            while at + size < len(tokens := get()) and len(tokens) - size >= least:
                at += 0 if self._take(**put(tokens[:at] + tokens[at + size :])) else size
            size //= 2

    def _lowest(self, what: object, least: int, now: int, take: Callable[[int], bool]) -> None:
        """Upwards in doubling steps and then by halves, so that few of the costly large values run."""
        again, passing, step = what in self._searched, least - 1, 1
        self._searched.add(what)
        while (count := least + step - 1) < now:
            if again and step == 4:  # searched before: go on only if the edge has moved
                if not take(now - 1):
                    return
                now, again = now - 1, False
            elif take(count):
                now = count
            else:
                passing, step = count, step * 2
        while now - passing > 1:
            middle = (now + passing) // 2
            passing, now = (passing, middle) if take(middle) else (middle, now)


def _is_batch(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], list | tuple)
