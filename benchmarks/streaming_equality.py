"""Show that a streamed reference changes nothing.

    python benchmarks/streaming_equality.py scores [MODEL_TYPE...]
    python benchmarks/streaming_equality.py verdicts [FAULT...]

scores     For each type of the sweep, three sequences in one sweep against the same in memory, bit for bit.
verdicts   For each fault of the catalogue, the checks that catch it, under a cap of one or two layers.

Exit code 1 means that something differs.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from from_tests import import_from_tests
from inferdiff.cli.sweep.running import model_types
from inferdiff.core.deferral import each
from inferdiff.core.errors import NotRun, UsageError
from inferdiff.core.trace import Forced, Precision, Rescored, Trace
from inferdiff.models import memory
from inferdiff.models.checkpoint_source import checkpoint_source
from inferdiff.models.files import resolve
from inferdiff.models.logs import quiet
from inferdiff.reference.sweeps import StreamedReference
from inferdiff.reference.truth import TransformersReference

_SAME = "the same"
_DIFFERS = "differs"
_LEAST_CAP = 250_000


def scores(names: Sequence[str]) -> Iterator[tuple[str, str]]:
    for model_type in model_types(names):
        with tempfile.TemporaryDirectory() as scratch:
            try:
                folder = resolve(f"tiny:{model_type}", Path(scratch)).folder
            except (UsageError, NotRun):
                yield model_type, "has no tiny model"
                continue
            for dtype in ("float32", "bfloat16"):
                yield f"{model_type} in {dtype}", _outcome_of_scores(folder, dtype)


def _outcome_of_scores(folder: Path, dtype: str) -> str:
    prompts = [tuple(range(10, 10 + length)) for length in (20, 3, 9)]
    traces = [Trace(prompt, tuple(range(50, 56)), Forced(6), Precision.plain(dtype)) for prompt in prompts]
    try:
        expected = [*map(TransformersReference(folder, "cpu", dtype).rescore, traces)]
    except (UsageError, NotRun):
        return "does not run in memory"
    try:
        reference = StreamedReference(checkpoint_source(folder), "cpu", dtype, 10**9)
        # float32 takes one expert at a time, and bfloat16 widens each weight as it is used.
        is_float32 = dtype == "float32"
        reference.store.room = replace(reference.store.room, keeps_experts=not is_float32, keeps_wide=is_float32)
        actual = reference.deferral.until_answered(lambda: each(reference.rescore, traces))
    except (UsageError, NotRun) as error:
        return "has no stack of layers" if "no stack of layers" in str(error) else f"{_DIFFERS}: {error}"
    return _SAME if all(map(_are_equal, actual, expected)) else _DIFFERS


def _are_equal(actual: Rescored, expected: Rescored) -> bool:
    def arrays(rescored: Rescored) -> list[Any]:
        of_routers = [array for router in rescored.routers for array in (np.array(router.error), router.chosen)]
        return [rescored.truth, rescored.plain, *of_routers]

    return [array.tobytes() for array in arrays(actual)] == [np.asarray(array).tobytes() for array in arrays(expected)]


def verdicts(names: Sequence[str]) -> Iterator[tuple[str, str]]:
    faults = import_from_tests("faults")

    def outcomes(fault: Any, **options: Any) -> dict[tuple[str, str], tuple[str, str | None]]:
        results = faults.run(fault, *fault.checks, diagnose=0, **options)
        return {(result.engine, result.check): (result.verdict, result.kind) for result in results}

    def streamed(fault: Any, cap: int = _LEAST_CAP) -> dict[tuple[str, str], tuple[str, str | None]]:
        try:
            with mock.patch.object(memory, "must_stream", return_value=True):  # also a model of one or two layers
                return outcomes(fault, memory=cap)
        except AssertionError as error:
            if "--memory is too small" not in str(error):
                raise
        return streamed(fault, 2 * cap)

    for name, fault in (faults.CATALOGUE | faults.HELD_OUT).items():
        if names and name not in names:
            continue
        if fault.obstacle:
            yield name, "cannot be planted"
            continue
        expected = outcomes(fault)
        actual = streamed(fault)
        yield name, _SAME if actual == expected else f"{_DIFFERS}: {actual} against {expected}"


def main() -> int:
    parts = {part.__name__: part for part in (scores, verdicts)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("names", nargs="*", metavar="NAME")
    given = parser.parse_args()
    counts: Counter[str] = Counter()
    with quiet(), contextlib.redirect_stderr(io.StringIO()):
        for name, outcome in parts[given.part](given.names):
            counts[outcome.partition(":")[0]] += 1
            if outcome != _SAME:
                print(f"{name}: {outcome}", flush=True)
    print(", ".join(f"{outcome}: {count}" for outcome, count in counts.items()))
    return int(_DIFFERS in counts)


if __name__ == "__main__":
    sys.exit(main())
