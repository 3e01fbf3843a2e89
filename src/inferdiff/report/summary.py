"""What a set of results amounts to. The terminal and the HTML report both show this."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from inferdiff.report.results import INTERNAL_ERROR, INTERRUPTED, NOT_APPLICABLE, Result


@dataclass(frozen=True)
class Group:
    """Results that say the same thing."""

    results: list[Result]

    @property
    def first(self) -> Result:
        return self.results[0]

    @property
    def dtypes(self) -> str:
        return ", ".join(dict.fromkeys(result.dtype for result in self.results))

    @property
    def checks(self) -> list[str]:
        return list(dict.fromkeys(result.name for result in self.results))


class Summary:
    def __init__(self, results: Sequence[Result]) -> None:
        self.results = list(results)
        self.counts = Counter(result.verdict for result in results)
        self.runs = list({result.run.get("id"): result.run for result in results if result.run}.values())
        findings: dict[object, list[Result]] = defaultdict(list)
        not_run: dict[str, list[Result]] = defaultdict(list)
        for result in results:
            if result.is_finding:
                findings[result.name, result.model, result.engine, result.device, result.verdict].append(result)
            elif result.verdict == "not-run":
                not_run[result.reason].append(result)
        self.findings = [Group(each) for each in findings.values()]
        groups = [Group(each) for each in not_run.values()]
        self.untested = [group for group in groups if group.first.kind != NOT_APPLICABLE]
        self.not_applicable = [group for group in groups if group.first.kind == NOT_APPLICABLE]
        self.incomplete = self._incomplete()

    def _incomplete(self) -> str | None:
        kinds = Counter(result.kind for result in self.results if result.verdict == "not-run")
        stored = Counter(result.run.get("id") for result in self.results)
        lost = sum(max(0, run.get("planned", 0) - stored[run.get("id")]) for run in self.runs)
        if unfinished := kinds[INTERRUPTED] + lost:
            return f"The run stopped early, with {plural(unfinished, 'check')} to go."
        if kinds[INTERNAL_ERROR]:
            return f"A fault in inferdiff itself stopped {plural(kinds[INTERNAL_ERROR], 'check')}."
        if not self.counts["pass"] and not self.findings:
            return "No check ran."
        return None

    @property
    def exit_code(self) -> int:
        return 1 if any(result.is_red for result in self.results) else 2 if self.incomplete else 0

    @property
    def headline(self) -> str:
        if self.findings:
            only_loss = all(group.first.kind == "loss" for group in self.findings)
            what = "loss beyond your budget" if only_loss else "wrong results or crashes that rounding does not explain"
            found = f"{plural(len(self.findings), 'finding')}: {what}."
            return f"{found} {self.incomplete}" if self.incomplete else found
        if self.incomplete:
            return f"No verdict. {self.incomplete}"
        if any("loss" in result.details or "completions" in result.details for result in self.results):
            return "No finding: what differs beyond rounding is the measured loss of quantization."
        return "No finding: every check that ran agrees with the reference up to rounding."

    @property
    def tally(self) -> str:
        counts = self.counts
        return (
            f"{counts['pass']} passed, {counts['diverged']} diverged, {counts['crashed']} crashed, "
            f"{counts['not-run']} not run"
        )


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
