"""Make a failing case smaller, for as long as it shows the same fault."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

from inferdiff.core import minimise
from inferdiff.core.calls import every_setting
from inferdiff.core.errors import Finding
from inferdiff.core.prompt import Prompt, TokenPrompt

Case = dict[str, Any]
"""The arguments of a check, or the prompts of a call."""
SETTINGS = "settings"
"""An optional key of a case: simpler values for settings of the check's calls, which the check does not draw."""

_CLEAR = 10.0
"""A shrunk finding stays this many times beyond its limit, or nearly as far as it was: it must show elsewhere too."""
_FIRST_CUT = 16
"""The length at which a long prompt is first tried."""


def are_simplifications(settings: object) -> bool:
    """Whether a stored value of ``SETTINGS`` is one that shrinking gives."""
    declared = every_setting()
    return isinstance(settings, dict) and all(
        name in declared and declared[name].shrinks_to(value) for name, value in settings.items()
    )


def same_fault(original: Finding, smaller: Finding) -> bool:
    """Whether the finding of a smaller case may stand for the original one."""
    if symptom(original) != symptom(smaller) or original.cause != smaller.cause:
        return False
    if "stage" in original.diagnosis and original.tags != smaller.tags:
        return False  # much can go wrong in one stage of a request, and only its tags tell those faults apart
    if _is_padded(smaller) and not _is_padded(original):
        return False
    return _excess(smaller) >= min(_CLEAR, 0.75 * _excess(original))


def symptom(finding: Finding) -> object:
    """What is wrong. That includes the rule that was broken, or the line that raised an exception."""
    raised = finding.details.get("raised", {})
    return finding.verdict, finding.kind, finding.rule, raised.get("file"), raised.get("line")


def _is_padded(finding: Finding) -> bool:
    origin = finding.origin
    if origin is None or origin.trace is None:
        return False
    return any(len(prompt) > len(origin.trace.prompt) for prompt in getattr(origin.call, "prompts", ()))


def _excess(finding: Finding) -> float:
    """How many times the finding's error exceeds its limit."""
    measure = finding.measure
    return measure.multiple / measure.limit if measure and measure.multiple >= 0 else float("inf")


class Shrinker:
    """Shrinks the prompts, values and settings of a case in turn, until none of them gets smaller."""

    def __init__(
        self,
        finding: Finding,
        case: Case,
        attempt: Callable[[Case], Finding | None],
        other_tokens: Callable[[int], list[int]],
        *,
        prompts: Mapping[str, int],
        values: Mapping[str, Any],
    ) -> None:
        """``attempt`` runs a case, and gives its finding if the fault shows. ``other_tokens`` gives unrelated ids.

        ``prompts`` names the arguments that are a prompt or a batch of them, each with the fewest tokens it may have.
        ``values`` names the other arguments, each with its simplest value.
        """
        self.finding = finding
        self.case = case
        self._first = finding
        self._attempt = attempt
        self._other_tokens = other_tokens
        self._prompts = prompts
        self._values = values
        self._tried: dict[str, Finding | None] = {}
        self._searched: set[object] = set()

    def run(self) -> None:
        """The best case so far stays in ``case`` if ``attempt`` raises an error."""
        for name in self._prompts:
            self._cut_long(name)
        before = None
        while before != self.case:
            before = self.case
            for name, value in self._settings.items():
                self._lower_setting(name, value)
            for name in self._prompts:
                if _is_batch(self.case[name]):
                    self._drop_rows(name)
            for name, simplest in self._values.items():
                self._simplify_value(name, simplest)
            for name, least in self._prompts.items():
                self._shrink_prompts(name, least)
            self._drop_settings()
        self._keep_degenerate_output()

    # Trying a case

    def _finding_of(self, case: Case) -> Finding | None:
        key = json.dumps(case, sort_keys=True)
        if key not in self._tried:
            self._tried[key] = self._attempt(case)
        return self._tried[key]

    def _take(self, changes: Case) -> bool:
        """Adopt the changes if the fault still shows with them."""
        case = self.case | changes
        if case == self.case or not (finding := self._finding_of(case)):
            return False
        self.case = case
        self.finding = finding
        return True

    def _take_settings(self, changes: Mapping[str, Any]) -> bool:
        return self._take({SETTINGS: {**self.case.get(SETTINGS, {}), **changes}})

    def _was_searched(self, what: object) -> bool:
        """Whether an earlier round has searched for the lowest value of ``what``. This round then has."""
        was_searched = what in self._searched
        self._searched.add(what)
        return was_searched

    # Settings and values

    @property
    def _settings(self) -> dict[str, Any]:
        """The settings of the failing call that shrinking may change."""
        if self.finding.origin is None:
            return {}
        call = self.finding.origin.call
        return {} if call.keeps_its_settings else dict(call.chosen)

    def _lower_setting(self, name: str, count: int) -> None:
        origin = self.finding.origin
        least = origin.call.declared[name].least
        # Once a crash is fixed, its input must still get as far as a draft.
        if name == "new_tokens" and "draft" in self._settings and origin.row is None:
            least = self._settings.get("draft_tokens", 0) + 2
        if least and name not in self._values:
            again = self._was_searched(name)
            minimise.lowest(least, count, lambda lower: self._take_settings({name: lower}), searched_before=again)

    def _drop_settings(self) -> None:
        """It starts from the last, since a setting is declared after the one that it builds on."""
        for name in reversed(self._settings):
            call = self.finding.origin.call
            if name in call.chosen and not (call.declared[name].least or call.declared[name].kept):
                self._take_settings(call.dropping(name))

    def _simplify_value(self, name: str, simplest: Any) -> None:
        value = self.case[name]
        if type(value) is int and type(simplest) is int:
            again = self._was_searched(name)
            minimise.lowest(simplest, value, lambda count: self._take({name: count}), searched_before=again)
        else:
            self._take({name: simplest})

    def _keep_degenerate_output(self) -> None:
        """A loop takes more tokens to show than the fault does, and it may be what the user came with."""
        if "degenerate" in self._first.tags - self.finding.tags:
            longer = {name: value for name, value in self.case.get(SETTINGS, {}).items() if name != "new_tokens"}
            finding = self._finding_of(self.case | {SETTINGS: longer})
            if finding and "degenerate" in finding.tags:
                self._take({SETTINGS: longer})

    # Prompts

    def _cut_long(self, name: str) -> None:
        """Try short starts of long token prompts before all else, since one try on them may use up the budget."""
        value = self.case[name]
        rows = value if _is_batch(value) else [value]
        if not all(isinstance(row, list) for row in rows):
            return
        length = _FIRST_CUT
        while 4 * length <= max(map(len, rows)):
            starts = [row[:length] for row in rows]
            if self._take({name: starts if _is_batch(value) else starts[0]}):
                return
            length *= 2

    def _drop_rows(self, name: str) -> None:
        """First try the wrong row alone, then with the longest row, which sets its padding. Then drop one at a time."""
        rows = self.case[name]
        wrong = self.finding.origin.row if self.finding.origin else None
        if wrong is not None and wrong < len(rows):
            longest = max(range(len(rows)), key=lambda index: len(rows[index]))
            for kept in ([wrong], sorted({wrong, longest}), range(max(wrong, longest) + 1)):
                if self._take({name: [rows[index] for index in kept]}):
                    break
        for index in reversed(range(len(self.case[name]))):
            rows = self.case[name]
            if len(rows) > 1:
                self._take({name: rows[:index] + rows[index + 1 :]})

    def _shrink_prompts(self, name: str, least: int) -> None:
        value = self.case[name]
        if not _is_batch(value):
            self._shrink_prompt(name, None, min(least, 2))
            return
        for row in sorted(range(len(value)), key=lambda row: -len(value[row])):
            self._shrink_prompt(name, row, least)

    def _shrink_prompt(self, name: str, row: int | None, least: int) -> None:
        """Shrink the argument ``name``, or one ``row`` of it if it is a batch."""

        def changes_for(prompt: Prompt) -> Case:
            if row is None:
                return {name: prompt.plain()}
            rows = list(self.case[name])
            rows[row] = prompt.plain()
            return {name: rows}

        def fails(prompt: Prompt) -> bool:
            return self._take(changes_for(prompt))

        prompt = Prompt.of(self.case[name] if row is None else self.case[name][row])
        if not isinstance(prompt, TokenPrompt):
            prompt.shrink(fails)
            return
        prompt = prompt.trimmed(fails, least, again=self._was_searched((name, row)))
        if len(prompt) <= max(least, 2):
            return
        unrelated = TokenPrompt(self._other_tokens(len(prompt)))
        only_its_length_matters = self._finding_of(self.case | changes_for(unrelated))
        if not only_its_length_matters:
            prompt.thinned(fails, least)


def _is_batch(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and not isinstance(value[0], int)
