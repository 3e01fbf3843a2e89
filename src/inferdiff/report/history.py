"""Several runs together: the latest state of each check, and how each finding got there."""

from __future__ import annotations

import enum
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from inferdiff.core.errors import UsageError
from inferdiff.core.results import FILE_NAME, NOT_APPLICABLE, Key, Result, read_results

_LOOK_BACK = 10
"""How many of the runs in ``earlier/`` are read at most."""
_SAME_INPUTS = ("seed", "profile", "prompts")


class Status(enum.StrEnum):
    """What has become of a finding over the runs."""

    NEW = "new"
    FIRST = "first checked"
    """No earlier run has a verdict on this check, so nobody knows whether the fault is new."""
    STILL = "still failing"
    NOT_RECHECKED = "not rechecked"
    UNCONFIRMED = "not seen again"
    """The check passed later, but only on other inputs."""
    FIXED = "fixed"
    FIXED_BEFORE = "fixed earlier"


@dataclass(frozen=True)
class Change:
    """The status of one check's last finding."""

    status: Status
    finding: Result
    """The last time that it failed."""
    witness: Result
    """The result that dates the status: the last pass of a new finding, the first failure of an old one, the fix."""


@dataclass(eq=False)
class Run:
    """The results that share a run id."""

    results: list[Result] = field(default_factory=list)
    age: int = 0
    """0 if no later run repeats a check of this one. Runs of one age are parts of one job."""
    before: Run | None = None
    """The last run that shares a check with this one."""

    @cached_property
    def facts(self) -> dict[str, Any]:
        """What the results store about their run.

        The last result has the run's final warnings. An engine's release comes only with that engine's results.
        """
        runs = {id(result.run): result.run for result in self.results}.values()
        environment = {name: value for run in runs for name, value in run.get("environment", {}).items()}
        return {"warnings": []} | self.results[-1].run | {"environment": environment}

    def values(self, name: str) -> list[str]:
        """The values of one of the run's facts. A run on several hosts, or a nightly job, can have more than one."""
        values = [result.run.get(name) for result in self.results]
        return sorted({str(value) for value in values if value is not None})

    @cached_property
    def setting(self) -> dict[str, str]:
        """The options and the environment that may explain a difference between two runs."""
        setting = {}
        for name, label in {"profile": "profile", "seed": "seed", "python": "--python"}.items():
            if values := self.values(name):
                setting[label] = ", ".join(values)
        return setting | {name: str(value) for name, value in self.facts["environment"].items()}

    @property
    def changes(self) -> list[tuple[str, str, str]]:
        """Each item of the environment that differs from the run before: its name, old value and new value."""
        old = (self.before or self).setting
        new = self.setting
        return [
            (name, old.get(name, "none"), new.get(name, "none")) for name in old | new if old.get(name) != new.get(name)
        ]


@dataclass(frozen=True)
class Round:
    """The runs of one age."""

    runs: list[Run]
    carried: list[Result]
    """Earlier verdicts of the checks that got none in this round. Leaving a check out mends nothing."""

    @property
    def started(self) -> str:
        return when(self.runs[-1].results[0])

    @cached_property
    def results(self) -> list[Result]:
        return [result for run in self.runs for result in run.results]

    @cached_property
    def standing(self) -> list[Result]:
        return self.results + self.carried

    @cached_property
    def counts(self) -> Counter[str]:
        """The verdicts of this round's results, and of the findings that it did not recheck."""
        counted = self.results + [result for result in self.carried if result.is_finding]
        return Counter("accepted" if result.is_finding and result.accepted else result.verdict for result in counted)

    @property
    def failed(self) -> int:
        return self.counts["diverged"] + self.counts["crashed"]

    @property
    def not_rechecked(self) -> int:
        """How many of the failed checks are carried over from an earlier round."""
        return sum(result.is_red for result in self.carried)

    @property
    def changes(self) -> list[tuple[str, str, str]]:
        return list(dict.fromkeys(change for run in self.runs for change in run.changes))

    @property
    def largest_passing_error(self) -> float | None:
        passed = [result for result in self.standing if result.verdict == "pass"]
        multiples = [multiple for result in passed for multiple in result.multiples.values() if multiple]
        return max(multiples, default=None)


class History:
    """Results sorted into runs and rounds, with the status of each finding."""

    def __init__(self, results: Iterable[Result]) -> None:
        by_id: dict[object, Run] = defaultdict(Run)
        for result in results:
            by_id[result.run.get("id")].results.append(result)
        self.runs = sorted(by_id.values(), key=lambda run: run.facts.get("started", ""))
        self._timelines: dict[Key, dict[Run, list[Result]]] = defaultdict(dict)
        for run in self.runs:
            for result in run.results:
                self._timelines[result.key].setdefault(run, []).append(result)
        self._relate_runs()
        self.rounds = list(self._rounds())
        self.changes = {change.finding.key: change for change in self._changes()} if self.compares else {}

    @property
    def compares(self) -> bool:
        """Whether there is an earlier round to compare with. Not for one run, nor for parts of one job."""
        return len(self.rounds) > 1

    @cached_property
    def latest(self) -> list[Result]:
        """The last word on each check. A finding stands until its check has run again, or no longer applies."""
        kept: set[int] = set()
        for timeline in self._timelines.values():
            kept.update(map(id, _standing_answer([*timeline.values()])))
        return [result for run in self.runs for result in run.results if id(result) in kept]

    def having(self, status: Status) -> list[Change]:
        return [change for change in self.changes.values() if change.status == status]

    def _relate_runs(self) -> None:
        """Give each run its age, and the run before it."""
        neighbours: dict[Run, set[Run]] = defaultdict(set)
        for runs in {tuple(timeline) for timeline in self._timelines.values()}:
            for earlier, later in itertools.pairwise(runs):
                neighbours[later].add(earlier)
        order = {run: place for place, run in enumerate(self.runs)}
        for run in reversed(self.runs):
            run.before = max(neighbours[run], key=order.__getitem__, default=None)
            for earlier in neighbours[run]:
                earlier.age = max(earlier.age, run.age + 1)

    def _rounds(self) -> Iterator[Round]:
        decided: dict[Key, list[Result]] = {}
        inapplicable: set[Key] = set()
        for age in sorted({run.age for run in self.runs}, reverse=True):
            runs = [run for run in self.runs if run.age == age]
            answers = {result.key: self._timelines[result.key][run] for run in runs for result in run.results}
            fresh = {key: results for key, results in answers.items() if _worst(results).verdict != "not-run"}
            inapplicable -= answers.keys()
            inapplicable |= {key for key, results in answers.items() if _worst(results).kind == NOT_APPLICABLE}
            carried = []
            for key, results in decided.items():
                if key not in fresh and key not in inapplicable:
                    carried += results
            yield Round(runs, carried)
            decided |= fresh

    def _changes(self) -> Iterator[Change]:
        for timeline in self._timelines.values():
            worst = {run: _worst(results) for run, results in timeline.items()}
            decided = {run: result for run, result in worst.items() if result.verdict != "not-run"}
            change = _last_change([*decided.values()])
            if change is None:
                continue
            last_run = [*decided][-1]
            if last_run.age and decided[last_run].is_finding:
                change = Change(Status.NOT_RECHECKED, change.finding, change.finding)
            elif last_run.age and change.status == Status.FIXED:
                change = Change(Status.FIXED_BEFORE, change.finding, change.witness)
            yield change


def _standing_answer(answers: Sequence[list[Result]]) -> list[Result]:
    """Of one check's results in each run: the last, unless that did not run and the last verdict was a finding."""
    last = answers[-1]
    if _worst(last).verdict != "not-run" or _worst(last).kind == NOT_APPLICABLE:
        return last
    decided = [results for results in answers if _worst(results).verdict != "not-run"]
    return decided[-1] if decided and _worst(decided[-1]).is_finding else last


def _last_change(verdicts: Sequence[Result]) -> Change | None:
    """What became of one check's last finding."""
    change: Change | None = None
    for previous, result in itertools.pairwise([None, *verdicts]):
        assert result is not None
        is_open = change is not None and change.status not in (Status.FIXED, Status.FIXED_BEFORE)
        if result.is_finding and change and is_open and not _came_after_an_accepted_one(result, change.finding):
            since = change.witness if change.status in (Status.STILL, Status.UNCONFIRMED) else change.finding
            change = Change(Status.STILL, result, since)
        elif result.is_finding:
            change = Change(Status.NEW if previous else Status.FIRST, result, previous or result)
        elif change and not is_open:
            change = Change(Status.FIXED_BEFORE, change.finding, change.witness)
        elif change and _ran_input(result, change.finding):
            change = Change(Status.FIXED, change.finding, result)
        elif change:
            change = Change(Status.UNCONFIRMED, change.finding, change.finding)
    return change


def _came_after_an_accepted_one(result: Result, before: Result) -> bool:
    return result.is_red and before.accepted and result.known.get("id") != before.known.get("id")


def _ran_input(passed: Result, finding: Result) -> bool:
    """Whether a later pass has run the finding's input: by a replay, or by drawing from the same seed."""
    if not finding.input or finding.input in passed.details.get("replayed", ()):
        return True
    return "seed" in finding.run and all(passed.run.get(name) == finding.run.get(name) for name in _SAME_INPUTS)


def _worst(results: list[Result]) -> Result:
    """The worst of a run's results with one key. Two conversions of a model can each give one about the original."""
    if len(results) == 1:
        return results[0]
    return max(results, key=lambda result: (result.is_finding, result.verdict == "pass"))


def earlier_results(folder: Path, current: Sequence[Result]) -> list[Result]:
    """From ``earlier/``, the last runs that had the checks of this one, and of those the same models.

    A damaged archive is passed over: it must not cost today's run its report.
    """
    subjects = {(result.model, result.engine) for result in current}
    keys = {result.key for result in current}
    run_ids = {result.run.get("id") for result in current}
    wanted = {result.key for result in current if result.verdict != "not-run"}
    earlier: list[Result] = []
    archives = sorted((folder / "earlier").glob(f"*/{FILE_NAME}"), key=lambda file: file.parent.name, reverse=True)
    for file in archives[:_LOOK_BACK]:
        try:
            results, _ = read_results(file)
        except UsageError:
            continue
        results = [
            result
            for result in results
            if (result.model, result.engine) in subjects and result.run.get("id") not in run_ids
        ]
        if any(result.key in keys for result in results):
            earlier = results + earlier
            wanted -= {result.key for result in results if result.verdict != "not-run"}
            if not wanted:
                break
    return earlier


def run_name(result: Result) -> str:
    """A run's time, shard, host and id. The shards of a job may start in the same minute, so the time is too little."""
    parts = []
    if shard := result.run.get("shard"):
        parts.append(f"shard {shard['index']}/{shard['count']}")
    parts += [str(result.run[name]) for name in ("host", "id") if result.run.get(name)]
    return f"{when(result)} ({', '.join(parts)})" if parts else when(result)


def when(result: Result) -> str:
    started: str = result.run.get("started", "")
    if started.endswith("+00:00"):
        return f"{started[:16].replace('T', ' ')} UTC"
    return started or "an undated run"
