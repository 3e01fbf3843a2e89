"""What a set of results amounts to. The terminal, the page and the exports all show this."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from inferdiff.core import tags
from inferdiff.core.compared import Against
from inferdiff.core.results import (
    INTERNAL_ERROR,
    INTERRUPTED,
    NO_TIME,
    NO_VALID_CALL,
    NOT_APPLICABLE,
    UNDECIDED,
    Result,
)
from inferdiff.core.words import plural, some
from inferdiff.report import shards
from inferdiff.report.basis import bases, references_of_output
from inferdiff.report.causes import Group, by_cause
from inferdiff.report.coverage import coverage, unanswered
from inferdiff.report.history import Change, History, Status, earlier_results
from inferdiff.report.launch import has_a_cost_without_a_budget, is_about_the_cost, lacks_a_cost, launch_lines
from inferdiff.report.loss import quantized_models, which_to_ship
from inferdiff.report.safe_paths import safe_paths

LOST = "lost"
"""A kind of ``not-run`` in a nightly job: the check ran before, and did not this time."""
BLOCKED = "blocked"
"""A kind of ``not-run`` in a nightly job: a whole part of the job could not run."""
_FEW_MODELS = 4
_UNEXPLAINED = "wrong results or crashes that rounding does not explain"


def _sort_of(finding: Result) -> str:
    """What sort of thing is wrong, for the headline. It holds no text of the user's."""
    if finding.kind == "loss":
        return "loss beyond your budget"
    if finding.kind == "ruin":
        return "lossy flags ruin the model"
    if tags.OTHER_MODEL in finding.tags and finding.verdict == "diverged":
        return "the command makes it another model than its files describe"
    return _UNEXPLAINED


def _tool_call_warnings(results: Sequence[Result]) -> list[str]:
    """A warning for each model that wrote no valid tool call.

    No engine is at fault, so this is no finding. But nobody should ship such a model for tools unawares.
    """
    reasons = {
        result.model: result.reason
        for result in reversed(results)
        if NO_VALID_CALL in result.details and result.verdict == "not-run"
    }
    return [f"Calls of tools may not work with {model}: {reason}." for model, reason in reasons.items()]


class Summary:
    """The findings, coverage and verdict of results. Of several runs, ``results`` has each check's latest state."""

    def __init__(self, results: Sequence[Result], *, one_shard: bool = False) -> None:
        self.one_shard = one_shard
        self.history = History(results)
        self.results = self.history.latest
        self.counts = Counter(result.verdict for result in self.results)
        current = set(map(id, self.results))
        self.runs = [run for run in self.history.runs if not run.age or not current.isdisjoint(map(id, run.results))]
        latest_runs = [run for run in self.runs if not run.age]
        self.warnings = list(dict.fromkeys(warning for run in latest_runs for warning in run.facts["warnings"]))
        self.warnings += _tool_call_warnings(self.results)
        self.findings = by_cause(result for result in self.results if result.is_finding)
        self.red = [group for group in self.findings if not group.first.accepted]
        self.accepted = [group for group in self.findings if group.first.accepted]
        not_run = defaultdict(list)
        for result in self.results:
            if result.verdict == "not-run":
                not_run[result.reason, result.kind].append(result)
        groups = sorted(map(Group, not_run.values()), key=lambda group: (not group.first.kind, -len(group.results)))
        self.untested = [group for group in groups if group.first.kind != NOT_APPLICABLE]
        self.not_applicable = [group for group in groups if group.first.kind == NOT_APPLICABLE]
        self.lost = [result for result in self.results if result.kind == LOST]
        self.blocked = [result for result in self.results if result.kind == BLOCKED]
        facts = [run.facts for run in self.runs]
        self.coverage = coverage(self.results, facts)
        self.launch = launch_lines(self.results)
        self.unanswered = [] if one_shard else unanswered(self.results, facts)
        self.incomplete = self._incomplete()
        self.looked_back = self.history.compares
        self.shows_trends = self.history.compares

    def look_back(self, *folders: Path) -> None:
        """Compare with the runs that this one replaced in its folder. They change no verdict and no exit code."""
        if not self.looked_back:
            earlier = [result for folder in folders for result in earlier_results(folder, self.results)]
            if earlier:
                self.history = History([*earlier, *self.results])
        self.looked_back = True

    def compare_with(self, earlier: Sequence[Result], rounds: int) -> None:
        """Compare with the given earlier results. Only the last ``rounds`` are shown: older ones may be incomplete."""
        self.history = History([*earlier, *self.results])
        del self.history.rounds[:-rounds]
        self.looked_back = True
        self.shows_trends = self.history.compares

    def status(self, group: Group) -> Status | None:
        """The status of an entry, if there is a history. It is new if any of its findings is."""
        if not self.history.changes:
            return None
        for status in (Status.NEW, Status.STILL, Status.FIRST, Status.NOT_RECHECKED):
            if self.change(group, status):
                return status
        return None

    def change(self, group: Group, status: Status) -> Change | None:
        """The first of an entry's findings that has this status."""
        for result in group.results:
            change = self.history.changes.get(result.key)
            if change and change.status == status:
                return change
        return None

    def new_first(self, groups: Sequence[Group]) -> list[Group]:
        """The groups with the new ones first, and the accepted ones last."""
        return sorted(groups, key=lambda group: (group.first.accepted, self.status(group) != Status.NEW))

    @cached_property
    def news(self) -> dict[Status, list[Group]]:
        """Today's entries by their status, and the earlier findings that are not among them."""
        news: dict[Status, list[Group]] = {}
        standing = {result.key for group in self.findings for result in group.results}
        for status in Status:
            gone = (change.finding for change in self.history.having(status) if change.finding.key not in standing)
            news[status] = [group for group in self.findings if self.status(group) == status] + by_cause(gone)
        return {status: groups for status, groups in news.items() if groups}

    @property
    def unsettled(self) -> list[Group]:
        """Earlier red findings that are gone from the latest state, and are not known to be fixed."""
        shown = set(map(id, self.findings))
        groups = self.news.get(Status.UNCONFIRMED, []) + self.news.get(Status.NOT_RECHECKED, [])
        return [group for group in groups if id(group) not in shown and not group.first.accepted]

    def _incomplete(self) -> str | None:
        """A sentence on why the run has no verdict, or ``None`` if it has one."""
        kinds = Counter(result.kind for result in self.results if result.verdict == "not-run")
        never_started = sum(max(0, run.facts.get("planned", 0) - len(run.results)) for run in self.runs)
        gaps = []
        if self.blocked:
            gaps.append(f"{plural(len(self.blocked), 'part')} of the job could not run in full.")
        if self.lost:
            gaps.append(f"{plural(len(self.lost), 'check')} that ran before did not run.")
        if gaps:
            return " ".join(gaps)
        if unfinished := kinds[INTERRUPTED] + never_started:
            return f"The run stopped early, with {plural(unfinished, 'check')} to go."
        if kinds[INTERNAL_ERROR]:
            return f"A fault in inferdiff itself stopped {plural(kinds[INTERNAL_ERROR], 'check')}."
        for result in self.results:
            if result.kind == UNDECIDED:
                return f"In {result.name} on {result.model}, {result.reason}."
        if self.one_shard:
            return None
        if gap := shards.gap(self.history.runs):
            return gap
        if self.unanswered:
            first, *more = self.unanswered
            if not more:
                return first
            return f"{first} The same goes for {plural(len(more), 'other thing')} that you asked for."
        if not any(result.has_a_verdict for result in self.results):
            return "Each check crashed or did not run." if self.findings else "No check ran."
        return None

    @property
    def exit_code(self) -> int:
        if self.red:
            return 1
        return 2 if self.incomplete else 0

    @property
    def answer(self) -> str:
        """The short answer to "can I ship?"."""
        if self.exit_code:
            return "Not ready to ship" if self.red else "No verdict"
        if self.one_shard:
            return "This shard passed; merge all shards for a verdict"
        if self.unsettled:
            return f"Passed, but {plural(len(self.unsettled), 'earlier finding')} may remain"
        if self.partial:
            answer = "A partial run passed"
        elif self.unjudged_loss:
            answer = "Ready to ship, if the loss is acceptable"
        else:
            answer = "Ready to ship, as far as tested"
        return answer + (", with accepted findings" if self.accepted else "")

    @cached_property
    def partial(self) -> str | None:
        """A sentence on why this run, even if it passes, is too little to ship on."""
        by_model: dict[str, list[Result]] = defaultdict(list)
        for basis in bases(self.results):
            by_model[basis.model] += basis.results
        uncompared = [
            model for model, results in by_model.items() if not any(result.judges_the_output for result in results)
        ]
        if uncompared:
            whose = "the model" if len(by_model) == 1 else plural(len(uncompared), "model")
            return f"The output of {whose} was not compared."
        if lacks_a_cost(self.results):
            return "The checks ran without the lossy flags, and the cost of those got no verdict."
        if without_time := sum(result.kind == NO_TIME for result in self.results):
            return f"--minutes left out {plural(without_time, 'check')}."
        if any(all(result.run.get("narrowed") for result in results) for results in by_model.values()):
            return "Only the chosen checks ran."
        return None

    @cached_property
    def compared(self) -> list[str]:
        """For each model of a run without red findings: what was compared, and how small a fault would have shown."""
        if self.red or not any(result.has_a_verdict for result in self.results):
            return []
        return [basis.sentences for basis in bases(self.results)]

    @cached_property
    def which_to_ship(self) -> list[str]:
        """A sentence for each original whose quantizations were held against a budget."""
        return list(filter(None, map(which_to_ship, quantized_models(self.results).values())))

    @cached_property
    def safe_paths(self) -> list[str]:
        """Sentences on which paths of a model are right, where others have findings. They change no verdict."""
        return safe_paths(self.results)

    @cached_property
    def unjudged_loss(self) -> bool:
        """Whether a loss was measured that has no budget. Such a quantization passes whatever it loses."""
        for models in quantized_models(self.results).values():
            for model in models:
                if model.figures and not model.budgets:
                    return True
        return has_a_cost_without_a_budget(self.results)

    @property
    def headline(self) -> str:
        accepted = f"{plural(len(self.accepted), 'finding')} that you have accepted"
        if self.red:
            sentences = [self._red_findings()]
            if self.accepted:
                sentences.append(f"Also {accepted}.")
            if self.incomplete:
                sentences.append(self.incomplete)
            return " ".join(sentences)
        if self.incomplete:
            return f"No verdict. {self.incomplete}" + (f" It has {accepted}." if self.accepted else "")
        passed = f"Nothing is wrong beyond {accepted}." if self.accepted else self._no_finding()
        return f"{passed} {self.partial}" if self.partial else passed

    def _red_findings(self) -> str:
        sorts = {_sort_of(group.lead) for group in self.red}
        what = _UNEXPLAINED if _UNEXPLAINED in sorts else ", and ".join(sorted(sorts))
        sentence = f"{plural(len(self.red), 'finding')}: {what}."
        known = sum(bool(group.first.known) for group in self.red)
        if not known:
            return sentence
        if known < len(self.red):
            return f"{sentence} Known issues explain {known:,} of them."
        return f"{sentence} Known issues explain {'them all' if known > 1 else 'it'}."

    def _no_finding(self) -> str:
        if any(is_about_the_cost(result) and result.verdict == "pass" for result in self.results):
            return f"{self._agreement()} The lossy flags were judged apart, and do not ruin the model."
        return self._agreement()

    def _agreement(self) -> str:
        references = references_of_output(self.results)
        if any("loss" in result.details or "completions" in result.details for result in self.results):
            return "No finding: what differs beyond rounding is the measured loss of quantization."
        if not references:
            return "No finding in the checks that ran."
        if set(references) == {Against.ITSELF}:
            return "No finding: the engine agrees with itself where that can be told without a reference."
        if set(references) == {Against.SENSE}:
            return "No finding: the engine's output makes plain sense."
        if set(references) == {Against.ITSELF, Against.SENSE}:
            return "No finding: the engine agrees with itself, and its output makes plain sense."
        if Against.PLAIN_RUN in references and Against.MODEL not in references:
            return "No finding: the server agrees with its own plain run up to rounding."
        if set(references) <= {Against.BASELINE, Against.ITSELF, Against.SENSE}:
            return "No finding: the server differs from the baseline no more than the baseline does from itself."
        return "No finding: every check that ran agrees with the reference up to rounding."

    @property
    def tally(self) -> str:
        counts = self.counts
        accepted = sum(len(group.results) for group in self.accepted)
        skipped = sum(len(group.results) for group in self.not_applicable)
        tally = (
            f"{counts['pass']:,} passed, {counts['diverged']:,} diverged, {counts['crashed']:,} crashed, "
            f"{counts['not-run']:,} not run"
        )
        if skipped:
            tally += f" ({skipped:,} of these {'does' if skipped == 1 else 'do'} not apply to the model)"
        if accepted:
            tally += f"; {plural(accepted, 'failed check')} accepted"
        return tally

    @property
    def models_line(self) -> str | None:
        """How many models have findings. Only a sweep, or another run of many models, gets this line."""
        models = {result.model for result in self.results}
        if len(models) <= _FEW_MODELS:
            return None
        failing = {result.model for result in self.results if result.is_finding}
        tested = failing | {result.model for result in self.results if result.verdict == "pass"}
        line = f"Of {len(models):,} models, {len(failing):,} with findings and {len(tested - failing):,} without"
        return line + (f"; no check ran on {some(sorted(models - tested))}." if models - tested else ".")

    @property
    def news_line(self) -> str | None:
        if not self.history.compares:
            return None
        always = (Status.NEW, Status.FIXED, Status.STILL)
        rest = (status for status in self.news if status not in (*always, Status.FIXED_BEFORE))
        counts = ", ".join(f"{len(self.news.get(status, ())):,} {status}" for status in (*always, *rest))
        return f"Since {self.history.rounds[-2].started}: {counts}."
