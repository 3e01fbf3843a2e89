"""How many of the catalogue's faults a shorter run catches, in float32 on tiny models.

    python benchmarks/in_less_time.py minutes    # under --minutes, with a fifth of the time of that model's default run
    python benchmarks/in_less_time.py large      # with the few cases that a large model gets on a CPU

The runs share one process, so their times leave out its start. Only the faults that need no other engine take part.
"""

from __future__ import annotations

import functools
import gc
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

from from_tests import import_from_tests
from inferdiff.core.budget import SMALL
from inferdiff.diagnose.reproduce import gathering
from inferdiff.inputs import effort
from inferdiff.runner import writer

faults = import_from_tests("faults")
helpers = import_from_tests("helpers")


@functools.cache
def healthy(model: str, dtype: str | None) -> tuple[float, set[tuple[str, str]]]:
    """The seconds of a run, and the checks that pass in it."""
    start = time.monotonic()
    results = helpers.session_of(model, dtype=dtype, diagnose=0).summary.results
    passing = {(result.check, result.dtype) for result in results if result.verdict == "pass"}
    return time.monotonic() - start, passing


def catches(fault: Any, dtype: str | None, **options: Any) -> bool:
    _, passing = healthy(fault.model, dtype)
    results = faults.run(fault, dtype=dtype, diagnose=0, **options)
    return any(result.verdict == fault.verdict and (result.check, result.dtype) in passing for result in results)


def in_a_fifth(planted: list[Any]) -> Iterator[bool]:
    """Whether each fault is caught in a fifth of the time that its model's healthy run takes."""
    for fault in planted:
        seconds, _ = healthy(fault.model, None)
        yield catches(fault, None, minutes=seconds / 60 / 5)


def as_large(planted: list[Any]) -> Iterator[bool]:
    """Whether each fault is caught with a large model's effort. Its own checks run, as if nobody had named them."""
    whole = effort.effort_for

    def large(options: Any, parameters: int, *where: str) -> effort.Effort:
        return whole(replace(options, checks=()), SMALL, *where)

    with mock.patch("inferdiff.checks.subject.effort_for", large):
        for fault in planted:
            yield any(result.verdict == fault.verdict for result in faults.run(fault, *fault.checks, diagnose=0))


def main(part: str) -> None:
    planted = [fault for fault in faults.CATALOGUE.values() if fault.engines == ["transformers"]]
    gc.freeze()
    with (
        mock.patch.object(writer, "write_report", lambda _, folder: folder),
        mock.patch.object(gathering, "add_facts"),
    ):
        caught = list({"minutes": in_a_fifth, "large": as_large}[part](planted))
    missed = [fault.name for fault, is_caught in zip(planted, caught, strict=True) if not is_caught]
    print(f"Caught {sum(caught)} of {len(planted)}. Missed: {', '.join(missed) or 'none'}.")


if __name__ == "__main__":
    main(sys.argv[1])
