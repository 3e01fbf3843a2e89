"""Expected scores for a script that cannot compute them: its reference is dequantized, rounded or not installed."""

from __future__ import annotations

import numpy as np

from inferdiff.checks.golden_files import file_name, read_golden
from inferdiff.checks.goldens import DEFAULT_FOLDER
from inferdiff.checks.judge import Judge
from inferdiff.core.calls import Generate
from inferdiff.core.trace import Floats, Forced, Greedy, Ints, Rescored, Trace
from inferdiff.engines.scripts import Assertion, NeedsInferdiff
from inferdiff.judge.calibration import LIKELY_TOKENS, LIMITS
from inferdiff.judge.floor import Floor, log_softmax
from inferdiff.resources import FIXTURES

_SHOWN = 3
"""How many of the likeliest tokens a script lists, beside the one that is furthest off."""


def from_the_reference(trace: Trace, rescored: Rescored, floor: Floor) -> Assertion | None:
    truth = log_softmax(rescored.truth)
    if trace.logits is None:
        ids = np.array(trace.tokens[: len(truth)])[:, None]
    else:  # the floor holds for the likely tokens alone
        ids = np.argsort(-truth, axis=-1)[:, :LIKELY_TOKENS]
    logprobs = np.take_along_axis(truth, ids, -1)
    if trace.logits is None and rescored.chosen is not None:
        logprobs = rescored.chosen[:, None]
    tolerances = floor.limit("token/worst") * floor.logprob
    return _first_wrong_step(trace, ids, logprobs, tolerances, "inferdiff's reference")


def from_the_golden(judge: Judge) -> tuple[Generate, Assertion]:
    """The first call of the model's golden that shows a drift, cut after the step at which it does."""
    subject = judge.subject
    name = file_name(subject.sources.require_original(), subject.dtype)
    folders = (subject.options.goldens or DEFAULT_FOLDER, FIXTURES / "goldens")
    golden = read_golden(next(folder / name for folder in folders if (folder / name).exists()))
    fine_limit, coarse_limit = LIMITS["token/worst"]
    limit = fine_limit if subject.dtype == "float32" else coarse_limit
    for case in golden.cases:
        call = Generate.of([case.prompt], Greedy(len(case.tokens)))
        [trace] = subject.recorder.run(call)
        _, floor = judge.rescore(trace)
        tolerances = limit * (np.array(case.floor) + floor.softmax)
        ids = np.array(case.top_tokens)
        if pinned := _first_wrong_step(trace, ids, np.array(case.top_logprobs), tolerances, "the golden"):
            return call.changed(new_tokens=pinned.expected["step"] + 1), pinned
    raise NeedsInferdiff("no single score is wrong beyond doubt: it takes the judge's whole measure")


def _first_wrong_step(trace: Trace, ids: Ints, logprobs: Floats, tolerances: Floats, source: str) -> Assertion | None:
    """The first step that is wrong beyond doubt, if a right engine would get there too. Rows have the best id first."""
    is_forced = isinstance(trace.settings, Forced)
    for step in range(min(len(ids), len(trace.tokens))):
        if trace.logits is not None:
            with np.errstate(invalid="ignore"):
                actual = log_softmax(trace.logits[step])[ids[step]]
        elif trace.logprobs is not None:
            actual = trace.logprobs[step : step + 1]
        else:
            return None
        errors = np.nan_to_num(np.abs(actual - logprobs[step]), nan=np.inf)
        tolerance = float(f"{tolerances[step]:.2g}")
        if errors.max() > tolerance:
            ranks = sorted({*range(min(_SHOWN, len(errors))), int(errors.argmax())})
            expected = {
                "step": step,
                "before": [] if is_forced else trace.tokens[:step],
                "ids": [int(ids[step, rank]) for rank in ranks],
                "logprobs": [round(float(logprobs[step, rank]), 7) for rank in ranks],
                "tolerance": tolerance,
                "has_logits": trace.logits is not None,
                "is_forced": is_forced,
                "source": source,
            }
            return Assertion("pinned_scores", expected)
        if trace.tokens[step] != ids[step, 0] and not is_forced:
            return None
    return None
