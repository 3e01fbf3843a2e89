"""Where only some dtypes, caches or kernels of a model have findings: which ones can be used."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from inferdiff.core import tags
from inferdiff.core.kernels import kernel_in_words
from inferdiff.core.results import Result
from inferdiff.core.target import ANY_DTYPE
from inferdiff.report.devices import engine_on_device

_EFFECTS = {tags.CLIPPED: "clips", "not-finite": "gives scores that are not finite"}


class _Place(NamedTuple):
    path: str
    """The dtype, cache or kernel that a result is of, in words."""
    question: Hashable
    """What the result has in common with the same check on the other paths."""


_PlaceOf = Callable[[Result], _Place | None]


def safe_paths(results: Iterable[Result]) -> list[str]:
    """One sentence for each model that has both a path with a finding and a path that is right."""
    subjects = defaultdict(list)
    for result in results:
        subjects[result.model, result.reference, result.engine, result.device].append(result)
    sentences = []
    for (model, _, engine, _), its_results in subjects.items():
        if advice := _advice(its_results, _cache_or_kernel) or _advice(its_results, _dtype):
            sentences.append(f"For {model} in {engine_on_device(its_results[0], engine)}, {advice}.")
    return sentences


def _advice(results: Sequence[Result], place_of: _PlaceOf) -> str | None:
    """Which paths of one kind are right and which to avoid, if every finding lies on such a path."""
    findings = [result for result in results if result.is_finding]
    if not findings or not all(map(place_of, findings)):
        return None
    wrong: dict[str, list[Result]] = defaultdict(list)
    passes: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        place = place_of(result)
        if place and result.is_finding:
            wrong[place.path].append(result)
        elif place and result.verdict == "pass" and result.positions:
            passes[place.path].append(result)
    right = [
        path
        for path, passed in passes.items()
        if path not in wrong and all(_is_free_of(finding, passed, place_of) for finding in findings)
    ]
    if not right:
        return None
    avoided = "; avoid ".join(path + _effect(its_findings) for path, its_findings in wrong.items())
    return f"{_listed(right)} {'is' if len(right) == 1 else 'are'} right as far as tested; avoid {avoided}"


def _dtype(result: Result) -> _Place | None:
    if result.dtype == ANY_DTYPE or result.kind == "metadata":
        return None
    return _Place(result.dtype, result.name)


def _cache_or_kernel(result: Result) -> _Place | None:
    if result.verdict == "diverged" and tags.NEEDS_FEATURE not in result.tags:
        return None
    check, _, variant = result.check.removesuffix("]").partition("[")
    if result.suite == "attention" and variant:
        return _Place(kernel_in_words(variant), (check, result.dtype))
    if result.cache:
        return _Place(f"the {result.cache} cache", (check, result.dtype))
    return None


def _is_free_of(finding: Result, passed: Sequence[Result], place_of: _PlaceOf) -> bool:
    """Whether the passes of one path show that it does not have a finding's fault.

    A path may pass only because it was not given the failing check, or because its noise hides the error.
    """
    if tags.WRONG_METADATA in finding.tags or (finding.diagnosis.get("tensor") and place_of is _dtype):
        return False  # every dtype reads the same files
    if finding.kind == "loss" or tags.CLIPPED in finding.tags:
        return True  # these belong to their compute type
    if place_of is _dtype and passed[0].dtype in finding.diagnosis.get("dtypes", ()):
        return False
    error = finding.request.get("error")
    failing_place = place_of(finding)
    for result in passed:
        place = place_of(result)
        same_question = place and failing_place and place.question == failing_place.question
        would_show = error is None or (result.sensitivity is not None and result.sensitivity < error)
        if same_question and would_show:
            return True
    return False


def _effect(findings: Sequence[Result]) -> str:
    """A clause on what all of a path's findings have in common, or nothing."""
    if all(finding.verdict == "crashed" for finding in findings):
        return ", which crashes"
    for tag, effect in _EFFECTS.items():
        if all(tag in finding.tags for finding in findings):
            return f", which {effect}"
    return ""


def _listed(words: Sequence[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last
