"""Measure how many planted faults inferdiff and the usual rules catch, and how often they alarm on healthy models.

    python benchmarks/detection.py [--only TEXT]... [--seeds N...] [--profile P] [--out FILE]

Each measurement is stored as it ends, and is not made again: a stopped run goes on where it was. Delete the file to
start anew. Exit code 1 means that a profile is below its target, or that a healthy model has an unexplained finding.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import itertools
import json
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import usual_answers
import usual_rules
from detection_tables import OURS, summarise
from from_tests import import_from_tests
from inferdiff.core.options import DTYPES, PROFILES
from inferdiff.core.results import INTERNAL_ERROR, Result
from inferdiff.diagnose.reproduce import gathering
from inferdiff.runner import writer

faults = import_from_tests("faults")
helpers = import_from_tests("helpers")

DENSE = "qwen2 gemma2 phi olmo2 granite cohere2 starcoder2 stablelm falcon opt bloom gptj glm4 smollm3 lfm2"
EXPERTS = "qwen2_moe olmoe granitemoe phimoe deepseek_v3 gpt_oss glm4_moe"
ENCODER_DECODER = "mt5 mbart marian pegasus"
HELD_OUT = f"{DENSE} {EXPERTS} {ENCODER_DECODER}".split()
"""The healthy architectures. None of them, and none of the seeds, is one that scripts/calibrate.py uses."""
SEEDS = tuple(range(33, 41))
"""The usual rules run on the first seed alone, since generating with the reference is a third of the time."""

_RULED = ("decoding/", "attention/", "golden/", "runtime_equals_dequantized")
"""The checks that end in a comparison of two outputs, for which one rule can take the place of another."""
_UNRULED = ("state", "ids", "frame", "packing")
"""The kinds of finding of the other checks."""
_SHARPEST = ("pooled_scores", "long_context", "long_output", "cache_equals_no_cache[dynamic]")

Row = dict[str, Any]
_answers: defaultdict[object, usual_answers.Answers] = defaultdict(dict)
_healthy: dict[object, list[Result]] = {}


def _without(fault: Any, run: Callable[..., list[Result]], *checks: str, **options: Any) -> list[Result]:
    """The same run on the healthy model, which many faults have in common."""
    key = (run, fault.model, fault.stage, *fault.engines, *checks, json.dumps(options))
    if key not in _healthy:
        _healthy[key] = run(fault, *checks, healthy=True, **options)
    return _healthy[key]


def _where(result: Result) -> str:
    return f"{result.engine} {result.name}"


def _judged(fault: Any, *checks: str, **options: Any) -> list[Result]:
    results: list[Result] = faults.run(fault, *checks, diagnose=0, **options)
    return results


def _watched(fault: Any, *checks: str, healthy: bool = False, **options: Any) -> list[Result]:
    """Runs the checks under the usual rules, in place of the judge.

    A golden stands for stored output, so for that check alone the reference never has the fault.
    """
    with_faulty_reference: Sequence[str] = ()
    with_healthy_reference: Sequence[str] = checks
    if fault.shared and not healthy:
        with_faulty_reference = [check for check in checks if "golden" not in check]
        with_healthy_reference = [check for check in checks if "golden" in check and "transformers" in fault.engines]
    results = []
    if with_faulty_reference:
        with usual_answers.applied(_answers[fault.model, fault.stage, fault.name], judged=False):
            results += _judged(fault, *with_faulty_reference, healthy=healthy, **options)
    if with_healthy_reference:
        with usual_answers.applied(_answers[fault.model, fault.stage, None], judged=False):
            results += _judged(fault, *with_healthy_reference, healthy=healthy, plant_in_reference=None, **options)
    return results


def our_finding(fault: Any, **options: Any) -> Result | None:
    """A finding that the healthy model does not give. A crash counts only if that is what the fault is.

    No check depends on another, so the likely ones go first.
    """
    for checks, engines in ((fault.checks, fault.engines[-1:]), (_SHARPEST, fault.engines), ((), fault.engines)):
        for result in _judged(fault, *checks, engines=engines, **options):
            if result.verdict == fault.verdict:
                # Under the nightly profile a healthy check takes minutes, so it gets the finding's input alone.
                replay = result.input if options.get("profile") == "nightly" else None
                healthy = _without(fault, _judged, result.check, engines=[result.engine], replay=replay, **options)
                if any(_where(control) == _where(result) and control.verdict == "pass" for control in healthy):
                    return result
    return None


def measure_fault(fault: Any, profile: str, dtype: str) -> Row:
    """Whether inferdiff catches a fault, and by which check."""
    finding = our_finding(fault, profile=profile, dtype=dtype)
    row = {"fault": fault.name, "profile": profile, "dtype": dtype, "held_out": fault.name in faults.HELD_OUT}
    if finding is None:
        return row | {"by": None, "caught": []}
    caught = [OURS]
    if finding.verdict == "crashed" or not any(text in finding.name for text in _RULED):
        caught += usual_rules.RULES  # no rule decides this, so each gets the credit
    return row | {"by": _where(finding), "caught": caught}


def measure_rules(fault: Any, dtype: str) -> Row:
    """Which of the usual rules catch a fault: a check's traces break them, and on the healthy model do not."""
    caught: set[str] = set()
    if fault.verdict == "diverged" and fault.finding not in _UNRULED:
        healthy = [result for result in _without(fault, _watched, *_RULED, dtype=dtype) if "rules" in result.details]
        silent = {_where(result): set(usual_rules.RULES) - set(result.details["rules"]) for result in healthy}
        likely = [result for result in healthy if result.check in fault.checks]
        others = [result for result in healthy if result.check not in fault.checks]
        for controls in (likely, others):
            names = [control.name for control in controls if silent[_where(control)] - caught]
            for result in _watched(fault, *names, dtype=dtype):
                caught |= silent.get(_where(result), set()).intersection(result.details.get("rules", ()))
    return {"fault": fault.name, "profile": "quick", "dtype": dtype, "caught": sorted(caught)}


def measure_healthy(architecture: str, seed: int, profile: str, *checks: str, ruled: bool) -> Row:
    """The results of a healthy model. If ``ruled``, each also lists the usual rules that it breaks."""
    with usual_answers.applied({}, judged=True) if ruled else contextlib.nullcontext():
        options = {"suites": ("decoding", "attention", "state"), "seed": seed, "diagnose": 0, "dtype": None}
        session = helpers.session_of(f"tiny:{architecture}@{seed}", *checks, profile=profile, **options)
    results = [
        {
            "check": result.name,
            "dtype": result.dtype,
            "verdict": INTERNAL_ERROR if result.kind == INTERNAL_ERROR else result.verdict,
            "rules": result.details.get("rules", []) if ruled else None,
            "multiples": result.multiples,
            "known": result.known.get("id"),
            "reason": None if result.verdict == "pass" else result.reason,
            "input": result.input,
        }
        for result in (session.summary.results if session.summary else ())
    ]
    experts = architecture in EXPERTS.split()
    return {"architecture": architecture, "seed": seed, "experts": experts, "error": session.error, "results": results}


def measurements(seeds: Sequence[int], effort: str) -> Iterator[tuple[str, Callable[[], Row]]]:
    """Yields the name of each measurement, and the function that makes it."""

    def planted(dtype: str) -> list[Any]:
        """The faults for this dtype. That of another engine's fault is fixed by its file, so it counts once."""
        return [fault for fault in faults.CATALOGUE.values() if dtype == "float32" or fault.engines == ["transformers"]]

    for profile, dtype in (("quick", "float32"), ("nightly", "float32"), ("quick", "bfloat16"), ("quick", "float16")):
        for fault in planted(dtype):
            yield f"fault {profile} {dtype} {fault.name}", functools.partial(measure_fault, fault, profile, dtype)
    for dtype, fault in itertools.product(DTYPES, faults.HELD_OUT.values()):
        yield f"held out {dtype} {fault.name}", functools.partial(measure_fault, fault, "quick", dtype)
    for dtype in ("float32", "bfloat16", "float16"):
        for fault in planted(dtype):
            yield f"rules {dtype} {fault.name}", functools.partial(measure_rules, fault, dtype)
    for seed in seeds:
        for architecture in HELD_OUT:
            measure = functools.partial(measure_healthy, architecture, seed, effort, ruled=seed == seeds[0])
            yield f"healthy {effort} {architecture}@{seed}", measure
    for architecture in HELD_OUT:
        measure = functools.partial(measure_healthy, architecture, seeds[0], "quick", "pooled", ruled=False)
        yield f"healthy pooled {architecture}@{seeds[0]}", measure


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", action="append", metavar="TEXT", help="only measurements whose name contains this")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS, help="of the healthy models")
    parser.add_argument("--profile", choices=PROFILES, default="sweep", help="of the healthy models")
    parser.add_argument("--out", type=Path, default=Path("reports/detection.jsonl"))
    given = parser.parse_args()
    chosen = {
        name: measure
        for name, measure in measurements(given.seeds, given.profile)
        if any(text in name for text in given.only or [""])
    }
    if not chosen:
        parser.error(f"no measurement has a name with {' or '.join(map(repr, given.only))}")
    gc.freeze()  # pytest collects garbage after each run, and would walk all that torch has imported
    given.out.parent.mkdir(parents=True, exist_ok=True)
    with (
        given.out.open("a+", encoding="utf-8") as file,
        # Nobody reads the page or the scripts of these runs.
        mock.patch.object(writer, "write_report", lambda summary, folder: folder),
        mock.patch.object(gathering, "add_facts"),
    ):
        file.seek(0)
        rows = {row["name"]: row for row in map(json.loads, file)}
        for number, (name, measure) in enumerate(chosen.items(), start=1):
            if name not in rows:
                print(f"[{number}/{len(chosen)}] {name}", file=sys.stderr, flush=True)
                rows[name] = {"name": name} | measure()
                print(json.dumps(rows[name]), file=file, flush=True)
    text, met = summarise([rows[name] for name in chosen])
    print(text)
    return int(not met)


if __name__ == "__main__":
    raise SystemExit(main())
