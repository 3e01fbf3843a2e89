"""Which findings have one cause."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from inferdiff.core import tags
from inferdiff.core.calls import every_setting
from inferdiff.core.errors import IN_THE_SCORES
from inferdiff.core.failures import raised
from inferdiff.core.results import Result

_FRAME = re.compile(r'^ +File "(.+)", line (\d+)', re.MULTILINE)
_LIBRARY = re.compile(r"[/\\](torch|numpy)[/\\]")
_ONE_CAUSE = ("template", "prompt-ids", "prompt", "sampler", "truncation")
_FEATURE_METHODS = ("converse", "reuse", "crowd", "stream", "with_lora")
"""The calls that are a feature in themselves, whatever their settings."""
_OF_A_CONTROL = {tags.WITHOUT_FEATURE, *tags.OF_THE_FEATURE, "several-end-tokens"}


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
        """The finding that stands for the others: the first of those that say most about the cause."""

        def telling(each: Result) -> tuple[bool, ...]:
            plain = tags.WITHOUT_FEATURE not in each.tags
            named = each.kind == "metadata", "suspect" in each.diagnosis, "module" in each.diagnosis
            return *named, plain and bool(each.request), bool(each.diagnosis), bool(each.hint)

        return max(self.results, key=telling)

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

    triggers = defaultdict(set)
    for finding in findings:
        triggers[_place(finding)].add(_trigger(finding))
    plain = _on_the_plain_path(findings)
    holders: dict[Hashable, int] = {}
    ties = []
    for index, finding in enumerate(findings):
        for tie, mark in _marks(finding, triggers[_place(finding)], plain.get(index)):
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
    return sorted(groups, key=lambda group: (group.first.accepted, bool(group.first.known), group.first.model))


def _marks(finding: Result, triggers: set[frozenset[str]], plain: Hashable) -> Iterator[tuple[str, Hashable]]:
    """Findings that share a mark have one cause. A known issue takes in only the findings that it explains.

    ``triggers`` are those of all findings in the same module. One module can have two faults, such as one with beams
    and one with padding; but a fault that shows without some feature explains the findings with it.
    """
    if known := finding.known.get("id"):
        yield "the same known issue", known
        return
    yield "", _in_any_dtype(finding)
    subject = finding.model, finding.reference, finding.engine
    if finding.diagnosis.get("module"):
        plainest = min((len(each), sorted(each)) for each in triggers if each <= _trigger(finding))[1]
        yield "the same first wrong module", (_place(finding), *plainest)
    if (tensor := finding.diagnosis.get("tensor")) and not finding.tags & tags.OF_THE_FEATURE:
        yield "the same tensor or field", (subject, tensor)
    if stage := finding.diagnosis.get("stage"):  # many things can go wrong in stopping or parsing
        yield (
            "the same stage of a request",
            (subject, stage, *sorted(finding.tags), stage in _ONE_CAUSE or finding.name),
        )
    if plain:
        yield "wrong scores even without the feature under test", plain
    if tags.ADAPTER_STRENGTH in finding.tags:
        yield "the same wrong scale of the adapter", subject
    if tags.DRIFTED in finding.tags:
        yield "the same drifted tokenizer.json", subject
    elif causes := finding.details.get("tokenization", {}).get("causes"):
        yield (
            "the same cause in the tokenizer",
            (subject, frozenset((each["cause"], each["characters"]) for each in causes)),
        )
    if finding.verdict == "crashed":
        # A result that was stored without ``raised`` has the error only in its reason.
        error = re.sub(r"\d+", "0", raised(finding.details) or finding.reason.partition(" raised ")[2])
        if error and (line := _line(finding)):
            yield "the same crash", (finding.engine, error, line)
        if ": " in error:  # with a message, which a bare AssertionError lacks
            yield "the same crash", (subject, error)
    elif tokens := finding.details.get("tokens"):
        sizes = map(finding.request.get, ("error", "allowed"))
        wrong: Hashable = finding.kind, frozenset(finding.tags - _OF_A_CONTROL), *sizes
        if "signs" not in finding.details:  # then only its reason tells, after the label of a row or beam
            wrong = finding.reason.rpartition(": ")[2]
        yield "the same wrong output", (subject, finding.details.get("prompt"), tuple(tokens), wrong)


def _on_the_plain_path(findings: list[Result]) -> dict[int, Hashable]:
    """A mark for each finding, by its index, whose scores are wrong whatever feature its check is about.

    Its control showed that, or it uses no feature, or only those that another check's control showed not to matter.
    Where diagnoses name several modules or tensors, there are several faults, and each finding stays with its own.
    """
    paths: dict[Hashable, dict[int, Result]] = defaultdict(dict)
    for index, each in enumerate(findings):
        has_a_path = each.request or each.tags & {tags.POOLED, tags.WITHOUT_FEATURE} or each.suite == "chat"
        if each.kind in IN_THE_SCORES and has_a_path and not each.known and not each.tags & tags.OF_THE_FEATURE:
            paths[each.model, each.reference, each.engine, each.device, each.dtype][index] = each
    marks: dict[int, Hashable] = {}
    for path, found in paths.items():
        idle = [frozenset(), *(_trigger(each) for each in found.values() if tags.WITHOUT_FEATURE in each.tags)]
        places = {
            index: each.diagnosis.get("tensor") or each.diagnosis.get("module")
            for index, each in found.items()
            if any(_trigger(each) <= features for features in idle)
        }
        several = len(set(places.values()) - {None}) > 1
        marks |= {index: (path, several and place) for index, place in places.items()}
    return marks


def _place(finding: Result) -> Hashable:
    return finding.model, finding.reference, finding.engine, finding.verdict, finding.diagnosis.get("module")


def _trigger(finding: Result) -> frozenset[str]:
    """The features that are left in the smallest failing call."""
    arguments = finding.request.get("arguments", {})
    settings = arguments.get("settings") or {}
    features = {
        "beams": settings.get("width", 1) > 1,
        "batch": len(arguments.get("prompts", ())) > 1,
        **{method: finding.request.get("method") == method for method in _FEATURE_METHODS},
        **{name: settings.get(name) for name, setting in every_setting().items() if setting.path},
        **{f"{name} {value}": value for name in ("cache", "attention") if (value := (arguments | settings).get(name))},
    }
    return frozenset(name for name, used in features.items() if used)


def _in_any_dtype(finding: Result) -> Hashable:
    return finding.name, finding.model, finding.reference, finding.engine, finding.device, finding.verdict


def _line(crash: Result) -> Hashable | None:
    """That raised the error. A tensor library raises the same errors for everyone, so its lines do not count."""
    frames = _FRAME.findall(crash.details.get("traceback", ""))
    return next((frame for frame in reversed(frames) if not _LIBRARY.search(frame[0])), None)
