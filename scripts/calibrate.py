"""Measure how many times the noise floor healthy runs reach, for each kind of evidence.

    python scripts/calibrate.py [MODEL]... [--engine E] [--seeds N] [--profile P] [--device D] [--lengths L ...]

Runs the real suites. Wherever the engine gives full logits, the same trace is also judged as if it had given only its
top five tokens, or only the chosen one, so that those limits are calibrated on the same runs.

A check that meets a packaged known issue is no healthy run, so it is left out of the figures. Exit code 1 means any
other finding, and 2 that a run gave no verdict or was stopped.
"""

from __future__ import annotations

import argparse
import csv
import itertools
import signal
import tempfile
from collections.abc import Iterator
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any, BinaryIO
from unittest import mock

import numpy as np
import pandas as pd

from inferdiff.checks import subject
from inferdiff.core.measure import Measure
from inferdiff.core.options import PROFILES, Options
from inferdiff.core.results import Result
from inferdiff.core.trace import Rescored, Trace
from inferdiff.inputs.effort import effort_for
from inferdiff.judge import rounding
from inferdiff.judge.floor import EPSILON, Floor, log_softmax
from inferdiff.plugin.launch import run_suites
from inferdiff.report.summary import Summary
from inferdiff.report.terminal import format_finding
from inferdiff.settings.flags import count
from inferdiff.settings.known import ALL_PACKAGED

HEALTHY = [f"tiny:{name}" for name in ("llama", "mistral", "qwen3", "gemma3_text", "gpt2", "gpt_neox", "phi3")]
HEALTHY += [f"tiny:{name}" for name in ("mixtral", "qwen3_moe", "t5", "bart")]
FIRST_SEED = 100
"""Calibration keeps to its own seeds, so that lower ones can test it."""
COLUMNS = ("model", "check", "verdict", "precision", "evidence", "multiple", "limit")


def largest_multiples(table: Path | BinaryIO) -> pd.DataFrame:
    """The largest multiple for each kind of evidence and precision. A line that is cut off is not counted."""
    rows = pd.read_csv(table, dtype={"multiple": "float64", "limit": "float64"}).dropna(subset="limit")
    return rows.groupby(["evidence", "precision"]).agg(
        comparisons=("multiple", "size"), largest=("multiple", "max"), limit=("limit", "max")
    )


def poorer_evidence(trace: Trace) -> Iterator[Trace]:
    """The trace as if the engine had given only its top five tokens, and only the chosen one."""
    if trace.logits is not None:
        logprobs = log_softmax(trace.logits).astype(np.float32)
        ids = np.argsort(-logprobs, axis=-1)[:, :5]
        bare = replace(trace, logits=None, score=None, routes=None)
        yield replace(bare, top=(ids, np.take_along_axis(logprobs, ids, -1)))
        yield replace(bare, logprobs=logprobs[np.arange(len(ids)), trace.tokens])


class Ledger:
    """Takes the comparisons and the result of each check, and stores them as that check ends."""

    def __init__(self, table: Path, results: Path | None) -> None:
        self.comparisons: list[tuple[str, str, float, float]] = []
        """The comparisons of the check that is running: precision, evidence, multiple and limit."""
        self.results: list[Result] = []
        self.planned = 0
        self._table = table
        self._file = results
        table.write_text(",".join(COLUMNS) + "\n")
        if results:
            results.write_text("")

    def plan(self, checks: list[dict[str, Any]]) -> None:
        self.planned = len(checks)

    def add(self, result: Result) -> None:
        with self._table.open("a", encoding="utf-8", newline="") as file:
            rows = () if result.accepted else self.comparisons
            csv.writer(file).writerows((result.model, result.check, result.verdict, *row) for row in rows)
        if self._file:
            with self._file.open("a", encoding="utf-8") as file:
                file.write(result.to_line())
        self.comparisons.clear()
        self.results.append(result)


def run(options: Options, ledger: Ledger) -> tuple[int, bool]:
    """Returns the exit code, and whether the run was stopped."""
    ledger.results = []
    ledger.planned = 0
    error = run_suites(options, relay=ledger).error
    summary = Summary(ledger.results)
    stopped = not error and len(ledger.results) < max(ledger.planned, 1)
    gap = error or ("The run was stopped." if stopped else summary.incomplete)
    findings = [format_finding(result) for result in ledger.results if result.is_red]
    print(options.models[0], "\n".join(filter(None, [*findings, gap])) or f"healthy: {summary.tally}", flush=True)
    if findings:
        return 1, stopped
    return (2 if gap else 0), stopped


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=HEALTHY)
    parser.add_argument("--engine", default="transformers")
    parser.add_argument("--seeds", type=count, default=3)
    parser.add_argument("--profile", choices=PROFILES, default="quick")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--lengths", type=int, nargs="+", default=[], help="run only prompts of these lengths")
    parser.add_argument("--csv", type=Path, help="also write every comparison here, as its check ends")
    parser.add_argument("--results", type=Path, help="also write the result of every check here, as it ends")
    given = parser.parse_args()
    measures = rounding.measures

    def recording(trace: Trace, rescored: Rescored, floor: Floor) -> list[Measure]:
        own = list(measures(trace, rescored, floor))
        recorded = list(own)
        for poorer in poorer_evidence(trace):
            recorded += [measure for measure in measures(poorer, rescored, floor) if measure.by_position]
        precision = max(astuple(trace.precision), key=EPSILON.__getitem__)
        ledger.comparisons.extend((precision, measure.kind, measure.multiple, measure.limit) for measure in recorded)
        return own

    def effort(*arguments: Any) -> Any:
        usual = effort_for(replace(arguments[0], dtypes=arguments[3:]), *arguments[1:])  # 16 bits get as much as 32
        usual = replace(usual, postponed=("flex", "compiled", "ladder"))
        return replace(usual, long_prompts=tuple(given.lengths), packaged_prompts=0) if given.lengths else usual

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    codes = []
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(rounding, "measures", recording),
        mock.patch.object(subject, "effort_for", effort),
    ):
        table = given.csv or Path(scratch, "comparisons.csv")
        ledger = Ledger(table, given.results)
        for model, seed in itertools.product(given.models, range(FIRST_SEED, FIRST_SEED + given.seeds)):
            options = Options(
                models=[f"{model}@{seed}" if model.startswith("tiny:") else model],
                suites=("decoding", "attention"),
                checks=["prompts_match"] if given.lengths else [],
                engines=[given.engine],
                device=given.device,
                profile=given.profile,
                seed=seed,
                diagnose=0,
                accept=[ALL_PACKAGED],
                out=Path(scratch),
            )
            code, stopped = run(options, ledger)
            codes.append(code)
            if stopped:
                break
        figures = largest_multiples(table)
    print("No comparison was made." if figures.empty else figures.round(1).to_string())
    return 1 if 1 in codes else max(codes)


if __name__ == "__main__":
    raise SystemExit(main())
