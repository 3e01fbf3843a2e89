"""Measure how many times the noise floor healthy runs reach, for each kind of evidence.

    python scripts/calibrate.py [MODEL]... [--engine E] [--seeds N] [--profile P] [--device D] [--lengths L ...]

Runs the real suites. Wherever the engine gives full logits, the same trace is also judged as if it had given only its
top five tokens, or only the chosen one, so that those limits are calibrated on the same runs.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Iterator
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd

from inferdiff.harness import subject
from inferdiff.harness.effort import effort_for
from inferdiff.harness.launch import run_suites
from inferdiff.judge import rounding
from inferdiff.judge.floor import EPSILON, Floor, log_softmax
from inferdiff.options import PROFILES, Options
from inferdiff.trace import Rescored, Trace

HEALTHY = [f"tiny:{name}" for name in ("llama", "mistral", "qwen3", "gemma3_text", "gpt2", "gpt_neox", "phi3")]
HEALTHY += [f"tiny:{name}" for name in ("mixtral", "qwen3_moe", "t5", "bart")]
FIRST_SEED = 100
"""Calibration keeps to its own seeds, so that lower ones can test it."""


def poorer_evidence(trace: Trace) -> Iterator[Trace]:
    if trace.logits is not None:
        logprobs = log_softmax(trace.logits).astype(np.float32)
        ids = np.argsort(-logprobs, axis=-1)[:, :5]
        bare = replace(trace, logits=None, score=None, routes=None)
        yield replace(bare, top=(ids, np.take_along_axis(logprobs, ids, -1)))
        yield replace(bare, logprobs=logprobs[np.arange(len(ids)), trace.tokens])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=HEALTHY)
    parser.add_argument("--engine", default="transformers")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--profile", choices=PROFILES, default="quick")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--lengths", type=int, nargs="+", default=[], help="run only prompts of these lengths")
    parser.add_argument("--csv", type=Path, help="also write every comparison here")
    given = parser.parse_args()
    rows: list[dict[str, Any]] = []
    measures, model = rounding.measures, ""

    def recording(trace: Trace, rescored: Rescored, floor: Floor) -> list[rounding.Measure]:
        own = list(measures(trace, rescored, floor))
        poorer = [m for each in poorer_evidence(trace) for m in measures(each, rescored, floor) if m.by_position]
        precision = max(astuple(trace.precision), key=EPSILON.__getitem__)
        rows.extend(
            {"model": model, "precision": precision, "evidence": m.kind, "multiple": m.multiple, "limit": m.limit}
            for m in own + poorer
        )
        return own

    def effort(*arguments: Any) -> Any:
        usual = effort_for(replace(arguments[0], dtypes=arguments[3:]), *arguments[1:])  # 16 bits get as much as 32
        usual = replace(usual, postponed=("flex", "ladder"))
        return replace(usual, long_prompts=tuple(given.lengths), packaged_prompts=0) if given.lengths else usual

    alarms = 0
    with mock.patch.object(rounding, "measures", recording), mock.patch.object(subject, "effort_for", effort):
        for model in given.models:
            for seed in range(FIRST_SEED, FIRST_SEED + given.seeds):
                with tempfile.TemporaryDirectory() as out:
                    options = Options(
                        models=[f"{model}@{seed}" if model.startswith("tiny:") else model],
                        suites=("decoding", "attention"),
                        checks=["prompts_match"] if given.lengths else [],
                        engines=[given.engine],
                        device=given.device,
                        profile=given.profile,
                        seed=seed,
                        out=Path(out),
                    )
                    session = run_suites(options)
                red = session.summary is None or session.summary.exit_code != 0
                alarms += red
                print(model, seed, session.error or (session.text if red else "healthy"), flush=True)
    table = pd.DataFrame(rows)
    if given.csv:
        table.to_csv(given.csv, index=False)
    worst = table.groupby(["evidence", "precision"]).agg(
        comparisons=("multiple", "size"), largest=("multiple", "max"), limit=("limit", "max")
    )
    print(worst.round(1).to_string())
    return int(alarms > 0)


if __name__ == "__main__":
    raise SystemExit(main())
