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
import importlib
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
from inferdiff.core.options import DTYPES, PROFILES
from inferdiff.core.results import INTERNAL_ERROR, Result
from inferdiff.diagnose.reproduce import gathering
from inferdiff.runner import writer

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
faults, helpers = map(importlib.import_module, ("faults", "helpers"))

DENSE = "qwen2 gemma2 phi olmo2 granite cohere2 starcoder2 stablelm falcon opt bloom gptj glm4 smollm3 lfm2"
EXPERTS = "qwen2_moe olmoe granitemoe phimoe deepseek_v3 gpt_oss glm4_moe"
ENCODER_DECODER = "mt5 mbart marian pegasus"
HELD_OUT = f"{DENSE} {EXPERTS} {ENCODER_DECODER}".split()
"""None of these, and none of the seeds, is one that scripts/calibrate.py uses."""
SEEDS = tuple(range(33, 41))
"""The usual rules run on the first alone: generating with the reference is a third of the time."""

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
    """A golden stands for stored output, so for that check alone the reference never has the fault."""
    results = []
    pinned = [check for check in checks if "golden" in check and "transformers" in fault.engines]
    live = [check for check in checks if "golden" not in check]
    for names, shares in ((live, True), (pinned, False)) if fault.shared and not healthy else ((checks, False),):
        with usual_answers.applied(_answers[fault.model, fault.stage, shares and fault.name], judged=False):
            reference = {} if shares else {"plant_in_reference": None}
            results += _judged(fault, *names, healthy=healthy, **options, **reference) if names else []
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
                if any(_where(each) == _where(result) and each.verdict == "pass" for each in healthy):
                    return result
    return None


def measure_fault(fault: Any, profile: str, dtype: str) -> Row:
    found = our_finding(fault, profile=profile, dtype=dtype)
    facts = {"fault": fault.name, "profile": profile, "dtype": dtype, "by": found and _where(found)}
    facts["held_out"] = fault.name in faults.HELD_OUT
    if found and (found.verdict == "crashed" or not any(text in found.name for text in _RULED)):
        return facts | {"caught": [OURS, *usual_rules.RULES]}  # no rule decides this, so each gets the credit
    return facts | {"caught": [OURS] if found else []}


def measure_rules(fault: Any, dtype: str) -> Row:
    """A rule catches a fault if a check's traces break it, and that check's traces on the healthy model do not."""
    caught: set[str] = set()
    if fault.verdict == "diverged" and fault.finding not in _UNRULED:
        healthy = [each for each in _without(fault, _watched, *_RULED, dtype=dtype) if "rules" in each.details]
        silent = {_where(each): set(usual_rules.RULES) - set(each.details["rules"]) for each in healthy}
        for likely in (True, False):
            left = (each for each in healthy if (each.check in fault.checks) == likely)
            names = [each.name for each in left if silent[_where(each)] - caught]
            for result in _watched(fault, *names, dtype=dtype):
                caught |= silent.get(_where(result), set()).intersection(result.details.get("rules", ()))
    return {"fault": fault.name, "profile": "quick", "dtype": dtype, "caught": sorted(caught)}


def measure_healthy(architecture: str, seed: int, profile: str, *checks: str, ruled: bool) -> Row:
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
    def planted(dtype: str) -> list[Any]:
        """The dtype of another engine's fault is that of its file."""
        return [each for each in faults.CATALOGUE.values() if dtype == "float32" or each.engines == ["transformers"]]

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
        name: each
        for name, each in measurements(given.seeds, given.profile)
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
