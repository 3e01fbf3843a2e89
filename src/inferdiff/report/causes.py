"""Which findings have one cause."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from inferdiff.report.results import Result

_FRAME = re.compile(r'^ +File "(.+)", line (\d+)', re.MULTILINE)
_LIBRARY = re.compile(r"[/\\](torch|numpy)[/\\]")


@dataclass(frozen=True)
class Group:
    """Results that say the same thing."""

    results: list[Result]
    ties: tuple[str, ...] = ()
    """What findings of different checks or models have in common."""

    @property
    def first(self) -> Result:
        return self.results[0]

    @cached_property
    def lead(self) -> Result:
        """The finding that stands for the others: the first of those with the best diagnosis."""
        return max(self.results, key=lambda each: (bool(each.diagnosis), "module" in each.diagnosis))

    @property
    def dtypes(self) -> str:
        return ", ".join(dict.fromkeys(result.dtype for result in self.results))

    @property
    def checks(self) -> list[str]:
        return list(dict.fromkeys(result.name for result in self.results))

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(result.model for result in self.results))

    @cached_property
    def parts(self) -> list[Group]:
        """One for each check and model, with its dtypes together. The lead comes first."""
        parts = defaultdict(list)
        for result in sorted(self.results, key=lambda each: each is not self.lead):
            parts[_in_any_dtype(result)].append(result)
        return [Group(results) for results in parts.values()]

    @cached_property
    def anchor(self) -> str:
        """A link to a finding should still work after the report is built again."""
        identity = ascii((*self.first.key, self.first.verdict, self.first.accepted))
        return f"finding-{hashlib.sha256(identity.encode()).hexdigest()[:10]}"


def by_cause(findings: Iterable[Result]) -> list[Group]:
    """Red ones first, and among those the unexplained. Accepted findings never share an entry with red ones."""
    findings = list(findings)
    leaders = list(range(len(findings)))

    def leader(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = leaders[leaders[index]]
            index = leaders[index]
        return index

    holders: dict[Hashable, int] = {}
    ties = []
    for index, finding in enumerate(findings):
        for tie, mark in _marks(finding):
            other = holders.setdefault((finding.accepted, tie, mark), index)
            if leader(other) != leader(index):
                leaders[leader(index)] = leader(other)
                ties.append((index, tie))
    members, reasons = defaultdict(list), defaultdict(list)
    for index, finding in enumerate(findings):
        members[leader(index)].append(finding)
    for index, tie in ties:
        reasons[leader(index)].append(tie)
    groups = (Group(each, tuple(dict.fromkeys(filter(None, reasons[index])))) for index, each in members.items())
    return sorted(groups, key=lambda group: (group.first.accepted, bool(group.first.known)))


def _marks(finding: Result) -> Iterator[tuple[str, Hashable]]:
    """Findings that share a mark have one cause. A known issue takes in only the findings that it explains."""
    if known := finding.known.get("id"):
        yield "the same known issue", known
        return
    yield "", _in_any_dtype(finding)
    subject = finding.model, finding.reference, finding.engine
    for place, tie in (("module", "the same first wrong module"), ("tensor", "the same tensor or field")):
        if name := finding.diagnosis.get(place):
            yield tie, (subject, name)
    if finding.verdict == "crashed":
        error = re.sub(r"\d+", "0", finding.reason.partition(" raised ")[2])
        if error and (line := _line(finding)):
            yield "the same crash", (finding.engine, error, line)
        if ": " in error:  # with a message, which a bare AssertionError lacks
            yield "the same crash", (subject, error)
    elif tokens := finding.details.get("tokens"):
        # Two checks that made the same call: all but the label of a row or beam is equal.
        error = finding.reason.rpartition(": ")[2]
        yield "the same wrong output", (subject, finding.details.get("prompt"), tuple(tokens), error)


def _in_any_dtype(finding: Result) -> Hashable:
    return finding.name, finding.model, finding.reference, finding.engine, finding.device, finding.verdict


def _line(crash: Result) -> Hashable | None:
    """That raised the error. A tensor library raises the same errors for everyone, so its lines do not count."""
    frames = _FRAME.findall(crash.details.get("traceback", ""))
    return next((frame for frame in reversed(frames) if not _LIBRARY.search(frame[0])), None)
