"""Expected scores for a script that cannot compute them: its reference is dequantized, rounded or not installed."""

from __future__ import annotations

import numpy as np

from inferdiff.core.trace import Floats, Forced, Ints, Trace
from inferdiff.engines.scripts import Facts
from inferdiff.judge.calibration import LIKELY_TOKENS
from inferdiff.judge.floor import log_softmax

_SHOWN = 3


def likely(trace: Trace, truth: Floats) -> tuple[Ints, Floats]:
    """The ids whose scores the trace has and the floor holds for, with their true log-probabilities."""
    logprobs = log_softmax(truth)
    if trace.logits is None:
        ids = np.array(trace.tokens[: len(truth)])[:, None]
    else:
        ids = np.argsort(-logprobs, axis=-1)[:, :LIKELY_TOKENS]
    return ids, np.take_along_axis(logprobs, ids, -1)


def pin(trace: Trace, ids: Ints, logprobs: Floats, floor: Floats, limit: float) -> Facts | None:
    """The first step that is wrong beyond doubt, if a right engine would get there too. Rows have the best id first."""
    for step in range(min(len(ids), len(trace.tokens))):
        if trace.logits is not None:
            with np.errstate(invalid="ignore"):
                actual = log_softmax(trace.logits[step])[ids[step]]
        elif trace.logprobs is not None:
            actual = trace.logprobs[step : step + 1]
        else:
            return None
        errors, allowed = (
            np.nan_to_num(np.abs(actual - logprobs[step]), nan=np.inf),
            float(f"{limit * floor[step]:.2g}"),
        )
        if errors.max() > allowed:
            chosen = sorted({*range(min(_SHOWN, len(errors))), int(errors.argmax())})
            expected = [[int(ids[step, rank]), round(float(logprobs[step, rank]), 7)] for rank in chosen]
            before = list(trace.tokens[:step])
            return {"step": step, "before": before, "expected": expected, "allowed": allowed, "limit": limit}
        if trace.tokens[step] != ids[step, 0] and not isinstance(trace.settings, Forced):
            return None
    return None
