"""Apply the usual rules to the traces that inferdiff's judge is given.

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

from inferdiff.checks.judge import Judge
from inferdiff.checks.subject import Subject
from inferdiff.core.errors import Crash, NotRun
from inferdiff.core.trace import Beam, Forced, Greedy, Trace
from inferdiff.engines.transformers.engine import TransformersEngine
from inferdiff.engines.transformers.loading import twin
from usual_rules import broken_rules

Answers = dict[object, Trace | None]


def _reference_of(subject: Subject) -> TransformersEngine:
    def load() -> TransformersEngine:
        engine = TransformersEngine.__new__(TransformersEngine)
        model = twin(vars(subject.reference)["model"])
        engine._adopt(model, str(model.dtype).removeprefix("torch."))
        return engine

    return subject.memo.get("usual reference", load)


def _answer(subject: Subject, trace: Trace, answers: Answers) -> Trace | None:
    """What the reference gives for the same request, on its plainest path."""
    asked = trace.settings
    fed = trace.prompt
    if isinstance(asked, Forced):
        fed += () if subject.engine.info.encoder_decoder else trace.tokens[:-1]
    elif isinstance(asked, Beam):
        stopping = True if asked.early_stopping == "top" else asked.early_stopping
        asked = replace(asked, attention=None, cache=None, early_stopping=stopping)
    else:
        asked = Greedy(asked.new_tokens, asked.end_tokens, asked.prefix)
    key = (subject.target.engine, subject.dtype, fed, asked)
    if key not in answers:
        reference = _reference_of(subject)
        answers[key] = None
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
    """Within it, each result lists the usual rules that its traces break in ``details["rules"]``.

    ``answers`` keeps the reference's outputs, for runs with the same reference. Unless ``judged``, the judge asserts
    nothing: a check ends at its first finding, and the other rules would never see its later cases.
    """

    def wrapped(name: str) -> Callable[..., None]:
        assertion = getattr(Judge, name)

        @functools.wraps(assertion)
        def both(judge: Judge, given: Any, *more: Any) -> None:
            subject = judge.subject
            rows = [(trace, _answer(subject, trace, answers)) for trace in _COMPARED[name](given)]
            pairs = [(actual, expected) for actual, expected in rows if expected]
            dtype = pairs[0][1].precision.weights if pairs else "float32"
            broken = broken_rules(pairs, dtype, raw=subject.target.engine == "transformers")
            judge.evidence.details["rules"] = sorted(broken.union(judge.evidence.details.get("rules", ())))
            if judged:
                assertion(judge, given, *more)

        return both

    with mock.patch.multiple(Judge, **{name: wrapped(name) for name in _COMPARED}):  # type: ignore[call-overload]
        yield
