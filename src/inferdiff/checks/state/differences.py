"""Whether a call in a live session gives what it gives on a fresh engine."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from inferdiff.checks.comparison import Comparison
from inferdiff.core.errors import Finding
from inferdiff.core.measure import Measure
from inferdiff.core.steps import Step
from inferdiff.core.trace import Floats, Rescored, Trace
from inferdiff.core.words import plural
from inferdiff.judge import rounding
from inferdiff.judge.exact import first_difference, same_routes
from inferdiff.judge.floor import Floor, distance


class AgainstFresh:
    """Compares live traces with fresh ones. A kept cache may change the rounding, and so decide a tie."""

    def __init__(self, comparison: Comparison, changed_settings: Sequence[Step]) -> None:
        """``changed_settings`` are the steps that have set something in both sessions."""
        self._comparison = comparison
        self._evidence = comparison.evidence
        self._changed_settings = changed_settings

    def compare(self, live_traces: Sequence[Trace], fresh_traces: Sequence[Trace]) -> None:
        """Raises a finding if the traces differ by more than rounding."""
        if len(live_traces) != len(fresh_traces):
            counts = f"{len(live_traces)} beams, not {len(fresh_traces)}"
            raise Finding("state", f"After the calls before it, the search gives {counts}.")
        for live, fresh in zip(live_traces, fresh_traces, strict=True):
            self._evidence.paths[live.path] = None
            if difference := self._difference(live, fresh):
                reason = f"After the calls before it, the last call differs from a fresh engine's. {difference}"
                raise self._comparison.finding("state", reason, live, expected=fresh.tokens)

    def _difference(self, live: Trace, fresh: Trace) -> str | None:
        """A sentence on how the two differ, or ``None`` if rounding explains it."""
        parting = first_difference(live.tokens, fresh.tokens)
        shorter = min(len(live.tokens), len(fresh.tokens))
        steps = shorter if parting is None else min(shorter, parting + 1)
        errors = _score_errors(live, fresh, steps, parting)
        if not errors.any():  # identical scores decide no tie
            if parting is None:
                return None
            return f"The tokens part at token {parting + 1}, with no difference in the scores."

        rescored, floor = self._comparison.rescore(fresh)
        measure = _worst(errors, fresh, floor)
        if measure.exceeded and not same_routes(live, fresh, len(live.prompt) + steps - 1):
            return self._misrouting(live)
        self._evidence.saw(measure)
        if measure.exceeded:
            return str(measure)
        if parting is None:
            return None

        if fresh.score is not None:
            tie = self._tied_beams(live, fresh, floor)
        elif parting == shorter:
            return f"It gives {plural(len(live.tokens), 'token')}, not {len(fresh.tokens)}."
        else:
            tie = self._tied_tokens(live, fresh, parting, rescored, floor)
        if tie is None:
            return None
        self._evidence.saw(tie)
        return str(tie) if tie.exceeded else None

    def _tied_tokens(self, live: Trace, fresh: Trace, position: int, rescored: Rescored, floor: Floor) -> Measure:
        """How far apart the two choices are.

        Engines report their logits before or after a repetition penalty, so a tie in either of them will do.
        """
        actual = live.tokens[position]
        expected = fresh.tokens[position]
        if fresh.logits is None and live.logprobs is not None and fresh.logprobs is not None:
            gap = abs(float(live.logprobs[position] - fresh.logprobs[position]))
        else:
            logits = (rescored.truth if fresh.logits is None else fresh.logits)[position]
            penalties = [step["value"] for step in self._changed_settings if step["name"].endswith("penalty")]
            seen = {*fresh.prompt, *fresh.tokens[:position]}

            def possible_scores(token: int) -> list[float]:
                return _before_and_after(float(logits[token]), penalties if token in seen else [])

            gap = min(abs(one - other) for one in possible_scores(actual) for other in possible_scores(expected))
        what = f"At token {position + 1} it chose id {actual} for {expected}, and the two are {gap:.2g} apart."
        return rounding.measure("choice", gap, floor.token[position], floor, what, position)

    def _tied_beams(self, live: Trace, fresh: Trace, floor: Floor) -> Measure | None:
        """How far apart two beams are whose reported scores agree. The reference knows only the default settings."""
        if self._changed_settings:
            return None
        reference = self._comparison.sides.reference
        actual, expected = reference.totals(fresh.prompt, [live.tokens, fresh.tokens], fresh.settings)
        what = f"A beam has other tokens, whose log-probability is {actual:.4f} and not {expected:.4f}."
        return rounding.measure("beam-score", abs(actual - expected), floor.of_sum(expected), floor, what)

    def _misrouting(self, trace: Trace) -> str | None:
        """A sentence on a wrong choice of experts, or ``None`` if rounding has only decided a tie between them."""
        for measure in rounding.measures(trace, *self._comparison.rescore(trace)):
            if measure.kind == "routing":
                self._evidence.saw(measure)
                if measure.exceeded:
                    return str(measure)
        self._evidence.note("Some scores differ from a fresh engine's after a tie between experts.")
        return None


def _score_errors(live: Trace, fresh: Trace, steps: int, parting: int | None) -> Floats:
    """How far the scores of the two are apart: once for a beam, and otherwise at each step that they share."""
    if live.score is not None and fresh.score is not None:
        return np.array([abs(live.score * live.divisor - fresh.score * fresh.divisor)])
    actual = _scores(live, steps)
    expected = _scores(fresh, steps)
    if actual.ndim > 1:
        return distance(actual, expected)
    return np.abs(actual - expected)[:parting]  # where they part, these are the scores of two different tokens


def _scores(trace: Trace, steps: int) -> Floats:
    """The logits of the first steps, or else the log-probabilities of their tokens, or else zeros."""
    scores = trace.logprobs if trace.logits is None else trace.logits
    return np.zeros(steps) if scores is None else scores[:steps]


def _worst(errors: Floats, fresh: Trace, floor: Floor) -> Measure:
    """The error that is the largest multiple of its noise floor."""
    if fresh.score is not None:
        what = f"A beam's log-probability is off by {errors[0]:.2g}."
        return rounding.measure("beam-score", errors[0], floor.of_sum(fresh.score * fresh.divisor), floor, what)
    position = int((errors / floor.logprob[: len(errors)]).argmax())
    what = f"Its scores are off by {errors[position]:.2g} at token {position + 1}."
    return rounding.measure("logits/worst", errors[position], floor.logprob[position], floor, what)


def _before_and_after(logit: float, penalties: Sequence[float]) -> list[float]:
    """The logit itself, and what each repetition penalty makes of it."""
    return [logit, *(logit * penalty if logit < 0 else logit / penalty for penalty in penalties)]
