"""How many of the catalogue's faults a shorter run catches, in float32 on tiny models.

    python benchmarks/in_less_time.py minutes    # under --minutes, with a fifth of the time of that model's default run
    python benchmarks/in_less_time.py large      # with the few cases that a large model gets on a CPU

The runs share one process, so their times leave out its start. Only the faults that need no other engine take part.
"""

from __future__ import annotations

import functools
import gc
import importlib
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from inferdiff.core.budget import SMALL
from inferdiff.diagnose.reproduce import gathering
from inferdiff.inputs import effort
from inferdiff.runner import writer

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
faults, helpers = map(importlib.import_module, ("faults", "helpers"))


@functools.cache
def healthy(model: str, dtype: str | None) -> tuple[float, set[tuple[str, str]]]:
    """The seconds of a run, and the checks that pass in it."""
    start = time.monotonic()
    results = helpers.session_of(model, dtype=dtype, diagnose=0).summary.results
    return time.monotonic() - start, {(each.check, each.dtype) for each in results if each.verdict == "pass"}


def catches(fault: Any, dtype: str | None, **options: Any) -> bool:
    passing, results = healthy(fault.model, dtype)[1], faults.run(fault, dtype=dtype, diagnose=0, **options)
    return any(each.verdict == fault.verdict and (each.check, each.dtype) in passing for each in results)


def in_a_fifth(planted: list[Any]) -> Iterator[bool]:
    return (catches(fault, None, minutes=healthy(fault.model, None)[0] / 60 / 5) for fault in planted)


def as_large(planted: list[Any]) -> Iterator[bool]:
    """Its own checks run alone, but as if nobody had named them."""
    whole = effort.effort_for

    def large(options: Any, parameters: int, *where: str) -> effort.Effort:
        return whole(replace(options, checks=()), SMALL, *where)

    with mock.patch("inferdiff.checks.subject.effort_for", large):
        for fault in planted:
            yield any(each.verdict == fault.verdict for each in faults.run(fault, *fault.checks, diagnose=0))


def main(part: str) -> None:
    planted = [each for each in faults.CATALOGUE.values() if each.engines == ["transformers"]]
    gc.freeze()
    with (
        mock.patch.object(writer, "write_report", lambda _, folder: folder),
        mock.patch.object(gathering, "add_facts"),
    ):
        caught = list({"minutes": in_a_fifth, "large": as_large}[part](planted))
    missed = [fault.name for fault, found in zip(planted, caught, strict=True) if not found]
    print(f"Caught {sum(caught)} of {len(planted)}. Missed: {', '.join(missed) or 'none'}.")


if __name__ == "__main__":
    main(sys.argv[1])
