"""Where only some dtypes, caches or kernels of a model have findings: which ones can be used."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from inferdiff.core import tags
from inferdiff.core.kernels import kernel_in_words
from inferdiff.core.results import Result
from inferdiff.core.target import ANY_DTYPE

Place = tuple[str, Hashable] | None
"""The path that a result is of, and what it has in common with the same check on the other paths."""

_EFFECTS = {tags.CLIPPED: "clips", "not-finite": "gives scores that are not finite"}


def safe_paths(results: Iterable[Result]) -> list[str]:
    """One sentence for each model that has both a path with a finding and a path that is right."""
    subjects = defaultdict(list)
    for result in results:
        subjects[result.model, result.reference, result.engine, result.device].append(result)
    return [
        f"For {model} in {engine} on {device}, {sentence}."
        for (model, _, engine, device), own in subjects.items()
        if (sentence := next(_sentences(own), None))
    ]


def _sentences(results: Sequence[Result]) -> Iterator[str]:
    findings = [result for result in results if result.is_finding]
    for place in (_variant, _dtype):
        wrong: dict[str, list[Result]] = defaultdict(list)
        passes: dict[str, list[Result]] = defaultdict(list)
        for result in results:
            if (at := place(result)) and (result.is_finding or (result.verdict == "pass" and result.positions)):
                (wrong if result.is_finding else passes)[at[0]].append(result)
        if not findings or not all(map(place, findings)):
            continue
        right = [
            path
            for path, passed in passes.items()
            if path not in wrong and all(_is_free_of(finding, passed, place) for finding in findings)
        ]
        if right:
            avoided = "; avoid ".join(path + _effect(found) for path, found in wrong.items())
            yield f"{_listed(right)} {'is' if len(right) == 1 else 'are'} right as far as tested; avoid {avoided}"


def _dtype(result: Result) -> Place:
    return None if result.dtype == ANY_DTYPE or result.kind == "metadata" else (result.dtype, result.name)


def _variant(result: Result) -> Place:
    check, _, variant = result.check.removesuffix("]").partition("[")
    noun = "attention" if result.suite == "attention" else "cache" if check == "cache_equals_no_cache" else None
    if not variant or not noun or (result.verdict == "diverged" and tags.NEEDS_FEATURE not in result.tags):
        return None
    path = f"the {variant} cache" if noun == "cache" else kernel_in_words(variant)
    return path, (check, result.dtype)


def _is_free_of(finding: Result, passed: Sequence[Result], place: Callable[[Result], Place]) -> bool:
    """A path may pass only because it was not given the failing check, or because its noise hides the error."""
    if tags.WRONG_METADATA in finding.tags or (finding.diagnosis.get("tensor") and place is _dtype):
        return False  # every dtype reads the same files
    if finding.kind == "loss" or tags.CLIPPED in finding.tags:
        return True  # these belong to their compute type
    if place is _dtype and passed[0].dtype in finding.diagnosis.get("dtypes", ()):
        return False
    error, (_, question) = finding.request.get("error"), place(finding) or ("", None)
    same = (each for each in passed if (at := place(each)) and at[1] == question)
    return any(error is None or (each.sensitivity is not None and each.sensitivity < error) for each in same)


def _effect(findings: Sequence[Result]) -> str:
    if all(finding.verdict == "crashed" for finding in findings):
        return ", which crashes"
    shared = set.intersection(*(finding.tags for finding in findings))
    return next((f", which {effect}" for tag, effect in _EFFECTS.items() if tag in shared), "")


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
