"""The flags of a launch command that a run says nothing about. It goes by what checks with a verdict really sent."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from inferdiff.core.launch import Role, Use
from inferdiff.core.results import EXERCISED, SHARED_FLAGS, TESTED_FLAGS, Result
from inferdiff.report.launch import by_command, is_about_the_cost, typed_flags

_FAR_LONGER = 2
"""A context is mentioned if it is more than so many times the longest sequence."""


def untested_flag_lines(results: Sequence[Result]) -> Iterator[tuple[str, str]]:
    """Lines of the coverage table."""
    for its_results in by_command(results):
        decided = [result for result in its_results if result.has_a_verdict]
        yield from _lines(its_results[-1].run, decided)


def _lines(run: Mapping[str, Any], decided: Sequence[Result]) -> Iterator[tuple[str, str]]:
    has_only_the_cost = all(map(is_about_the_cost, decided))
    untested = defaultdict(list)
    on_both_sides = []
    unknown = []
    for flag in run.get("flags", ()):
        if flag["role"] == Role.ACCESS or any(_is_named(flag, result) for result in decided):
            continue
        if any(_is_tested(flag, result) for result in decided):
            if flag["role"] == Role.UNKNOWN:
                unknown.append(flag["typed"])
        elif has_only_the_cost and any(_is_on_both_sides_of_the_cost(flag, result) for result in decided):
            on_both_sides.append(flag["typed"])
        else:
            untested[_what_it_takes(flag)].append(flag["typed"])
    if untested:
        yield "Flags not tested", "; ".join(f"{' '.join(flags)} (takes {use})" for use, flags in untested.items())
    if on_both_sides:
        yield "Flags on both sides", f"{' '.join(on_both_sides)} (only the cost ran with them, so they are not judged)"
    if shared := [flag["typed"] for flag in run.get("flags", ()) if _is_in_the_plain_run(flag, decided)]:
        yield "Flags of the plain run", f"{' '.join(shared)} (it has them too, so a fault of theirs is on both sides)"
    if unknown:
        yield "Unknown flags", f"{' '.join(unknown)} (in the command, but a request may not have reached them)"
    if access := typed_flags(run, Role.ACCESS):
        yield "Flags left out", f"{access} (the server listened on loopback, without a key)"
    longest = max((_exercised(result, "longest", int) for result in decided), default=0)
    context = run.get("context", 0)
    if longest and context > _FAR_LONGER * longest:
        yield "Context", f"tested up to {longest:,} of its {context:,} tokens"


def _is_named(flag: Mapping[str, str], result: Result) -> bool:
    return flag["name"] in _names(result.diagnosis.get("flags"))


def _is_in_the_plain_run(flag: Mapping[str, str], decided: Sequence[Result]) -> bool:
    return any(flag["name"] in _names(result.details.get(SHARED_FLAGS)) for result in decided)


def _is_tested(flag: Mapping[str, str], result: Result) -> bool:
    if flag["name"] in _names(result.details.get(TESTED_FLAGS)):
        return True
    if flag["role"] == Role.SAMPLER:
        return False
    # The check of the cost has all other flags on both sides.
    is_its_concern = is_about_the_cost(result) == (flag["role"] == Role.LOSSY)
    return is_its_concern and flag["name"] in _exercised(result, "flags", list)


def _is_on_both_sides_of_the_cost(flag: Mapping[str, str], result: Result) -> bool:
    return flag["role"] not in (Role.LOSSY, Role.SAMPLER) and flag["name"] in _exercised(result, "flags", list)


def _what_it_takes(flag: Mapping[str, str]) -> str:
    if flag["use"] in (Use.OTHER, Use.UNMODELLED):
        return flag["use"]
    if flag["role"] == Role.LOSSY:
        return "a verdict on the cost, against the engine or the model"
    if flag["use"] == Use.SAMPLING:
        return "a verdict on what it does to sampling"
    return "a verdict under a command that has it" if flag["use"] == Use.ANY else flag["use"]


def _exercised(result: Result, name: str, kind: type) -> Any:
    """A field of what a result's requests have exercised. It is empty if the stored one is damaged."""
    stored = result.details.get(EXERCISED)
    value = stored.get(name) if isinstance(stored, dict) else None
    return value if isinstance(value, kind) else kind()


def _names(stored: object) -> list[object]:
    return stored if isinstance(stored, list) else []
