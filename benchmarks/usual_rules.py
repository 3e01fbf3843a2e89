"""The rules by which engines are usually compared, on pairs of traces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from inferdiff.core.trace import Floats, Forced, Tokens, Trace
from inferdiff.judge.exact import first_difference
from inferdiff.judge.floor import log_softmax

TEXT = "text equality"
TOP_5 = "top 5"
ALLCLOSE = "allclose"
ALLCLOSE_FLAT = "allclose at 1e-4"
RULES = (TEXT, TOP_5, ALLCLOSE, ALLCLOSE_FLAT)

# The figures are those of tests/test_modeling_common.py in transformers. _test_eager_matches_sdpa_inference has the
# first three, and _test_eager_matches_batched_and_grouped_inference has the last for every dtype.
_TOLERANCES = {"float32": (1e-6, 1e-4), "float16": (5e-3, 5e-3), "bfloat16": (1e-2, 1e-2)}
"""The absolute and the relative tolerance, on a CPU."""
_BFLOAT16_SHARE = 0.03
"""In bfloat16 the absolute tolerance is at least this share of the largest value."""
_CLOSE_ROWS = 0.8
"""The share of a batch's rows that must be close."""
_FLAT = 1e-4


def broken_rules(pairs: Sequence[tuple[Trace, Trace]], dtype: str, *, raw: bool = True) -> set[str]:
    """The rules that a batch breaks. ``pairs`` has each row beside the reference's.

    Without ``raw``, logits are compared as log-probabilities.
    """
    broken: set[str] = set()
    close = []
    for actual, expected in pairs:
        actual_text = _text(actual)
        expected_text = _text(expected)
        position = first_difference(actual_text, expected_text)
        steps = min(len(actual_text), len(expected_text))
        if position is not None:
            broken.add(TEXT)
            if position < steps and not (
                _in_top_5(actual_text[position], expected, position)
                and _in_top_5(expected_text[position], actual, position)
            ):
                broken.add(TOP_5)
        # Past the first difference the two sides were fed other tokens, so nobody compares their scores.
        alike = None if position is None or isinstance(actual.settings, Forced) else min(position, steps)
        scores = _scores(actual, expected, alike, raw)
        absolute, relative = _TOLERANCES[dtype]
        if dtype == "bfloat16":
            absolute = max(absolute, _BFLOAT16_SHARE * float(np.abs(scores[np.isfinite(scores)]).max(initial=0)))
        close.append(np.allclose(scores[0], scores[1], atol=absolute, rtol=relative))
        if not np.allclose(scores[0], scores[1], atol=_FLAT, rtol=_FLAT):
            broken.add(ALLCLOSE_FLAT)
    if close and np.mean(close) < _CLOSE_ROWS:
        broken.add(ALLCLOSE)
    return broken


def _text(trace: Trace) -> Tokens:
    """The output of a trace. In one pass over given tokens, that is the token that each position prefers."""
    forced = isinstance(trace.settings, Forced) and trace.logits is not None
    return tuple(np.argmax(np.asarray(trace.logits), -1).tolist()) if forced else trace.tokens


def _in_top_5(token: int, trace: Trace, position: int) -> bool:
    return trace.logits is None or token in np.argsort(-trace.logits[position])[:5]


def _scores(actual: Trace, expected: Trace, alike: int | None, raw: bool) -> Floats:
    """A row for each side, of all that both report while their first ``alike`` tokens, or all, are the same."""
    parts: list[tuple[Any, Any]] = []
    if actual.logits is not None and expected.logits is not None:
        steps = None if alike is None else min(alike + 1, len(actual.logits), len(expected.logits))
        logits = actual.logits[:steps], expected.logits[:steps]
        parts.append(logits if raw else (log_softmax(logits[0]), log_softmax(logits[1])))
    elif actual.logprobs is not None:
        parts.append((actual.logprobs[:alike], _chosen(expected)[:alike]))
    if actual.score is not None and expected.score is not None and alike is None:
        parts.append(([actual.score], [expected.score]))
    return np.array([[value for part in parts for value in np.ravel(part[side])] for side in (0, 1)])


def _chosen(trace: Trace) -> Floats:
    if trace.logprobs is not None:
        return trace.logprobs
    chosen: Floats = log_softmax(np.asarray(trace.logits))[np.arange(len(trace.tokens)), trace.tokens]
    return chosen
