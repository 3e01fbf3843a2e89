"""The rules by which engines are usually compared, applied to the traces that inferdiff's judge is given.

Their users run the reference as they run the candidate: it generates freely, in the same dtype. Here that is the
judge's own reference model, with eager attention and one prompt at a time.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np

from inferdiff.checks.subject import Judge, Subject
from inferdiff.core.errors import Crash, NotRun
from inferdiff.core.trace import Beam, Floats, Forced, Greedy, Tokens, Trace
from inferdiff.engines.transformers.engine import TransformersEngine
from inferdiff.engines.transformers.loading import twin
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

Answers = dict[object, Trace | None]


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


def _reference_of(subject: Subject) -> TransformersEngine:
    def load() -> TransformersEngine:
        engine, model = TransformersEngine.__new__(TransformersEngine), twin(vars(subject.reference)["model"])
        engine._adopt(model, str(model.dtype).removeprefix("torch."))
        return engine

    return subject.part("usual reference", load)


def _answer(subject: Subject, trace: Trace, answers: Answers) -> Trace | None:
    """What the reference gives for the same request, on its plainest path."""
    asked, fed = trace.settings, trace.prompt
    if isinstance(asked, Forced):
        fed += () if subject.engine.info.encoder_decoder else trace.tokens[:-1]
    elif isinstance(asked, Beam):
        stopping = True if asked.early_stopping == "top" else asked.early_stopping
        asked = replace(asked, attention=None, cache=None, early_stopping=stopping)
    else:
        asked = Greedy(asked.new_tokens, asked.end_tokens, asked.prefix)
    if (key := (subject.target.engine, subject.dtype, fed, asked)) not in answers:
        reference, answers[key] = _reference_of(subject), None
        with contextlib.suppress(Crash, NotRun):
            if isinstance(asked, Beam):
                answers[key] = reference.search([fed], asked)[0][0]
            elif isinstance(asked, Greedy):
                answers[key] = reference.generate([fed], asked)[0]
            else:
                answers[key] = reference.prefill(fed, len(trace.tokens), None)
    return answers[key]


_COMPARED: dict[str, Callable[[Any], Sequence[Trace]]] = {
    "equal_up_to_rounding": list,
    "same_tokens": lambda trace: [trace],
    "beams_survive_rescoring": lambda searches: [beams[0] for beams in searches if beams],
    "same_beams": lambda beams: beams[:1],
    "ranked": lambda beams: [],
}
"""Each assertion of the judge, and the traces that it is about. Of a search, users compare the best beam."""


@contextlib.contextmanager
def applied(answers: Answers, *, judged: bool) -> Iterator[None]:
    """Each result lists the rules that its traces break in ``details["rules"]``.

    ``answers`` keeps the reference's outputs, for runs with the same reference. Unless ``judged``, the judge asserts
    nothing: a check ends at its first finding, and the other rules would never see its later cases.
    """

    def wrapped(name: str) -> Callable[..., None]:
        assertion = getattr(Judge, name)

        @functools.wraps(assertion)
        def both(judge: Judge, given: Any, *more: Any) -> None:
            subject = judge.subject
            rows = [(trace, _answer(subject, trace, answers)) for trace in _COMPARED[name](given)]
            pairs = [(ours, theirs) for ours, theirs in rows if theirs]
            dtype = pairs[0][1].precision.weights if pairs else "float32"
            broken = broken_rules(pairs, dtype, raw=subject.target.engine == "transformers")
            judge.evidence.details["rules"] = sorted(broken.union(judge.evidence.details.get("rules", ())))
            if judged:
                assertion(judge, given, *more)

        return both

    with mock.patch.multiple(Judge, **{name: wrapped(name) for name in _COMPARED}):  # type: ignore[call-overload]
        yield
