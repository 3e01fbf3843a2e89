"""Which findings have one cause."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from inferdiff.core import tags
from inferdiff.core.calls.base import KINDS
from inferdiff.core.errors import IN_THE_SCORES
from inferdiff.core.failures import raised
from inferdiff.core.results import Result

_FRAME = re.compile(r'^ +File "(.+)", line (\d+)', re.MULTILINE)
_LIBRARY = re.compile(r"[/\\](torch|numpy)[/\\]")
_STAGES_WITH_ONE_CAUSE = ("template", "prompt-ids", "prompt", "sampler", "truncation")
"""Findings at one of these stages of a request share a cause. Many things can go wrong in stopping or parsing."""
_CHOICES_OF_A_PATH = ("cache", "attention", "form")
"""Arguments and settings of which each value is a feature of its own."""
_TAGS_OF_A_CONTROL = {tags.WITHOUT_FEATURE, *tags.OF_THE_FEATURE, "several-end-tokens"}
"""These say how a check's control run went, and not what is wrong with the output."""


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
        return max(self.results, key=_how_telling)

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
        """A group for each check and model, with its dtypes together. The lead comes first."""
        parts = defaultdict(list)
        for result in sorted(self.results, key=lambda result: result is not self.lead):
            parts[_in_any_dtype(result)].append(result)
        return [Group(results) for results in parts.values()]

    @cached_property
    def anchor(self) -> str:
        """The id of this finding in the page. It is stable, so that a link still works after a rebuild."""
        identity = ascii((*self.first.key, self.first.verdict, self.first.accepted))
        return f"finding-{hashlib.sha256(identity.encode()).hexdigest()[:10]}"


def _how_telling(finding: Result) -> tuple[bool, ...]:
    """A sort key for how much a finding says about its cause, the weightiest part first."""
    return (
        finding.kind == "metadata",
        "right_command" in finding.diagnosis,
        "suspect" in finding.diagnosis,
        "module" in finding.diagnosis,
        tags.WITHOUT_FEATURE not in finding.tags and bool(finding.request),
        bool(finding.diagnosis),
        bool(finding.hint),
    )


def by_cause(findings: Iterable[Result]) -> list[Group]:
    """Group findings that share a mark, directly or through others. Accepted and red ones never share a group.

    Red groups come first, and among those the ones that no known issue explains.
    """
    findings = list(findings)
    parents = list(range(len(findings)))  # a union-find forest over the indices

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    triggers = defaultdict(set)
    for finding in findings:
        triggers[_place(finding)].add(_trigger(finding))
    plain_marks = _marks_of_the_plain_path(findings)
    first_with_mark: dict[Hashable, int] = {}
    ties = []
    for index, finding in enumerate(findings):
        for tie, mark in _marks(finding, triggers[_place(finding)], plain_marks.get(index)):
            other = first_with_mark.setdefault((finding.accepted, tie, mark), index)
            if root(other) != root(index):
                parents[root(index)] = root(other)
                ties.append((index, tie))

    members = defaultdict(list)
    for index, finding in enumerate(findings):
        members[root(index)].append(finding)
    group_ties = defaultdict(list)
    for index, tie in ties:
        if tie:
            group_ties[root(index)].append(tie)
    groups = [Group(results, tuple(dict.fromkeys(group_ties[index]))) for index, results in members.items()]
    return sorted(groups, key=lambda group: (group.first.accepted, bool(group.first.known), group.first.model))


def _marks(finding: Result, triggers: set[frozenset[str]], plain_mark: Hashable) -> Iterator[tuple[str, Hashable]]:
    """A finding's marks, each with the tie in words. Findings that share a mark have one cause.

    A known issue takes in only the findings that it explains. ``triggers`` are those of all findings in the same
    module. One module can have two faults, such as one with beams and one with padding; but a fault that shows without
    some feature explains the findings with it.
    """
    if issue_id := finding.known.get("id"):
        yield "the same known issue", issue_id
        return
    yield "", _in_any_dtype(finding)
    subject = finding.model, finding.reference, finding.engine
    if flags := finding.diagnosis.get("flags"):  # restarts have shown its cause, so no likeness counts
        yield "the same flags", (subject, frozenset(map(str, flags)))
        return
    if finding.diagnosis.get("module"):
        own_trigger = _trigger(finding)
        contained = [sorted(trigger) for trigger in triggers if trigger <= own_trigger]
        plainest = min(contained, key=lambda features: (len(features), features))
        yield "the same first wrong module", (_place(finding), *plainest)
    tensor = finding.diagnosis.get("tensor")
    if tensor and not finding.tags & tags.OF_THE_FEATURE:
        yield "the same tensor or field", (subject, tensor)
    if stage := finding.diagnosis.get("stage"):
        check = None if stage in _STAGES_WITH_ONE_CAUSE else finding.name
        yield "the same stage of a request", (subject, stage, *sorted(finding.tags), check)
    if plain_mark:
        yield "wrong scores even without the feature under test", plain_mark
    if tags.ADAPTER_STRENGTH in finding.tags:
        yield "the same wrong scale of the adapter", subject
    if tags.DRIFTED in finding.tags:
        yield "the same drifted tokenizer.json", subject
    elif causes := finding.details.get("tokenization", {}).get("causes"):
        mismatches = frozenset((cause["cause"], cause["characters"]) for cause in causes)
        yield "the same cause in the tokenizer", (subject, mismatches)
    if finding.verdict == "crashed":
        for mark in _marks_of_a_crash(finding, subject):
            yield "the same crash", mark
    elif tokens := finding.details.get("tokens"):
        yield "the same wrong output", (subject, finding.details.get("prompt"), tuple(tokens), _what_is_wrong(finding))


def _marks_of_a_crash(crash: Result, subject: Hashable) -> Iterator[Hashable]:
    # A result that was stored without ``raised`` has the error only in its reason.
    error = raised(crash.details) or crash.reason.partition(" raised ")[2]
    error = re.sub(r"\d+", "0", error)
    line = _raising_line(crash)
    if error and line:
        yield crash.engine, error, line
    if ": " in error:  # with a message, which a bare AssertionError lacks
        yield subject, error


def _what_is_wrong(finding: Result) -> Hashable:
    """The kind, tags and size of a wrong output."""
    if "signs" not in finding.details:  # stored without tags, so only its reason tells, after a row's or beam's label
        return finding.reason.rpartition(": ")[2]
    own_tags = frozenset(finding.tags - _TAGS_OF_A_CONTROL)
    return finding.kind, own_tags, finding.request.get("error"), finding.request.get("allowed")


def _marks_of_the_plain_path(findings: list[Result]) -> dict[int, Hashable]:
    """A mark for each finding, by its index, whose scores are wrong whatever feature its check is about.

    Its control showed that, or it uses no feature, or only those that another check's control showed not to matter.
    Where diagnoses name several modules or tensors, there are several faults, and each finding stays with its own.
    """
    by_target: dict[Hashable, dict[int, Result]] = defaultdict(dict)
    for index, finding in enumerate(findings):
        if _may_be_on_the_plain_path(finding):
            target = finding.model, finding.reference, finding.engine, finding.device, finding.dtype
            by_target[target][index] = finding
    marks: dict[int, Hashable] = {}
    for of_target, candidates in by_target.items():
        harmless = {_trigger(finding) for finding in candidates.values() if tags.WITHOUT_FEATURE in finding.tags}
        harmless.add(frozenset())
        places = {}
        for index, finding in candidates.items():
            if any(_trigger(finding) <= features for features in harmless):
                places[index] = finding.diagnosis.get("tensor") or finding.diagnosis.get("module")
        several_faults = len(set(places.values()) - {None}) > 1
        for index, place in places.items():
            marks[index] = (of_target, place if several_faults else None)
    return marks


def _may_be_on_the_plain_path(finding: Result) -> bool:
    if finding.kind not in IN_THE_SCORES or finding.known or finding.tags & tags.OF_THE_FEATURE:
        return False
    if finding.request or finding.tags & {tags.POOLED, tags.WITHOUT_FEATURE}:
        return True
    return finding.suite == "chat"  # earlier releases stored a chat's finding without its request


def _place(finding: Result) -> Hashable:
    """The first wrong module of a finding, with the model and engine that it is in."""
    return finding.model, finding.reference, finding.engine, finding.verdict, finding.diagnosis.get("module")


def _trigger(finding: Result) -> frozenset[str]:
    """The features that are left in the smallest failing call."""
    method = finding.request.get("method")
    if not isinstance(method, str):
        return frozenset()
    if method not in KINDS:  # a later release has stored it, so its arguments may mean anything
        return frozenset({method})
    kind = KINDS[method]
    arguments = finding.request.get("arguments", {})
    settings = arguments.get("settings") or {}
    features = {name for name, setting in kind.declared_settings().items() if setting.path and settings.get(name)}
    if not kind.is_plain:
        features.add(method)
    if settings.get("width", 1) > 1:
        features.add("beams")
    if len(arguments.get("prompts", ())) > 1:
        features.add("batch")
    for name in _CHOICES_OF_A_PATH:
        if choice := (arguments | settings).get(name):
            features.add(f"{name} {choice}")
    return frozenset(features)


def _in_any_dtype(finding: Result) -> Hashable:
    return finding.name, finding.model, finding.reference, finding.engine, finding.device, finding.verdict


def _raising_line(crash: Result) -> tuple[str, str] | None:
    """The file and line that raised the error. A tensor library raises the same for everyone, so it does not count."""
    for file, line in reversed(_FRAME.findall(crash.details.get("traceback", ""))):
        if not _LIBRARY.search(file):
            return file, line
    return None
