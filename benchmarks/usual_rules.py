"""The rules by which engines are usually compared, on pairs of traces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from inferdiff.core.trace import Floats, Forced, Tokens, Trace
from inferdiff.judge.exact import first_difference
from inferdiff.judge.floor import log_softmax

TEXT, TOP_5, ALLCLOSE, ALLCLOSE_FLAT = RULES = ("text equality", "top 5", "allclose", "allclose at 1e-4")

# The figures are those of tests/test_modeling_common.py in transformers. _test_eager_matches_sdpa_inference has the
# first three, and _test_eager_matches_batched_and_grouped_inference has the last for every dtype.
_TOLERANCES = {"float32": (1e-6, 1e-4), "float16": (5e-3, 5e-3), "bfloat16": (1e-2, 1e-2)}
"""Absolute and relative, on a CPU."""
_BFLOAT16_SHARE = 0.03
"""In bfloat16 the absolute tolerance is at least this share of the largest value."""
_CLOSE_ROWS = 0.8
"""The share of a batch's rows that must be close."""
_FLAT = 1e-4


def broken_rules(pairs: Sequence[tuple[Trace, Trace]], dtype: str, *, raw: bool = True) -> set[str]:
    """Of a batch: each row beside the reference's. Without ``raw``, logits are compared as log-probabilities."""
    broken: set[str] = set()
    close = []
    for ours, theirs in pairs:
        mine, other = _text(ours), _text(theirs)
        at = first_difference(mine, other)
        steps = min(len(mine), len(other))
        if at is not None:
            broken.add(TEXT)
            if at < steps and not (_in_top_5(mine[at], theirs, at) and _in_top_5(other[at], ours, at)):
                broken.add(TOP_5)
        # Past the first difference the two sides were fed other tokens, so nobody compares their scores.
        alike = None if at is None or isinstance(ours.settings, Forced) else min(at, steps)
        scores = _scores(ours, theirs, alike, raw)
        absolute, relative = _TOLERANCES[dtype]
        if dtype == "bfloat16":
            absolute = max(absolute, _BFLOAT16_SHARE * float(np.abs(scores[np.isfinite(scores)]).max(initial=0)))
        close.append(np.allclose(scores[0], scores[1], atol=absolute, rtol=relative))
        if not np.allclose(scores[0], scores[1], atol=_FLAT, rtol=_FLAT):
            broken.add(ALLCLOSE_FLAT)
    return broken | ({ALLCLOSE} if close and np.mean(close) < _CLOSE_ROWS else set())


def _text(trace: Trace) -> Tokens:
    """In one pass over given tokens, it is the token that each position prefers."""
    forced = isinstance(trace.settings, Forced) and trace.logits is not None
    return tuple(np.argmax(np.asarray(trace.logits), -1).tolist()) if forced else trace.tokens


def _in_top_5(token: int, trace: Trace, at: int) -> bool:
    return trace.logits is None or token in np.argsort(-trace.logits[at])[:5]


def _scores(ours: Trace, theirs: Trace, alike: int | None, raw: bool) -> Floats:
    """A row for each side, of all that both report while their first ``alike`` tokens, or all, are the same."""
    parts: list[tuple[Any, Any]] = []
    if ours.logits is not None and theirs.logits is not None:
        steps = None if alike is None else min(alike + 1, len(ours.logits), len(theirs.logits))
        mine, other = ours.logits[:steps], theirs.logits[:steps]
        parts.append((mine, other) if raw else (log_softmax(mine), log_softmax(other)))
    elif ours.logprobs is not None:
        parts.append((ours.logprobs[:alike], _chosen(theirs)[:alike]))
    if ours.score is not None and theirs.score is not None and alike is None:
        parts.append(([ours.score], [theirs.score]))
    return np.array([[value for part in parts for value in np.ravel(part[side])] for side in (0, 1)])


def _chosen(trace: Trace) -> Floats:
    if trace.logprobs is not None:
        return trace.logprobs
    chosen: Floats = log_softmax(np.asarray(trace.logits))[np.arange(len(trace.tokens)), trace.tokens]
    return chosen
