"""Run a candidate on each prompt, judge it, and put the outcome into words."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from inferdiff.agreement import Agreement, NotCompared
from inferdiff.api import hints, prompts, sides, untouched
from inferdiff.api.sides import Sides
from inferdiff.checks.case_space import Case, CaseSpace
from inferdiff.checks.comparison import Comparison
from inferdiff.checks.evidence import Evidence
from inferdiff.checks.loading import require_attention_to_input
from inferdiff.checks.pooled.pool import Pool
from inferdiff.core import tags
from inferdiff.core.compared import MIN_POSITIONS
from inferdiff.core.errors import Finding, NotApplicable, NotRun, UsageError
from inferdiff.core.interfaces import Reference
from inferdiff.core.recorder import Recorder
from inferdiff.core.trace import Tokens, Trace
from inferdiff.core.words import plural
from inferdiff.inputs.effort import Effort
from inferdiff.inputs.tokens import Inputs
from inferdiff.models.text import Text
from inferdiff.report.terminal import paragraph
from inferdiff.runner.loop import CaseLoop

__tracebackhide__ = True

_OWN_PROMPTS = 4
_SHOWN = 100
"""How many characters of a prompt or an output are shown, from its end."""


def compare(
    reference: Any, candidate: Any, given: object, tokenizer: Any, new_tokens: object, dtype: object
) -> Agreement | Exception:
    """What ``assert_agree`` returns or raises. Errors are returned, so that tracebacks start at the caller's line."""
    try:
        if type(new_tokens) is not int or new_tokens < 1:
            raise UsageError(f"new_tokens is a whole number, 1 or more, and not {new_tokens!r}.")
        asked = None if given is None else prompts.read(given)
        text: Text | None = None if tokenizer is None else prompts.GivenText(tokenizer)
        named = None if dtype is None else str(dtype).removeprefix("torch.")
        with untouched.process(), contextlib.ExitStack() as stack:
            with untouched.own_work():
                pair = sides.load(reference, candidate, named, new_tokens, stack)
                if asked is None or not all(isinstance(prompt, tuple) for prompt in asked):
                    text = text or pair.text or sides.text_beside(reference)
                sequences = _Sequences(pair, text or pair.text or Text(), asked, new_tokens)
            try:
                return sequences.agreement()
            except Finding as finding:
                hint = None
                with contextlib.suppress(NotRun), untouched.own_work():  # the finding stands without a hint
                    hint = hints.likely_cause(pair, candidate)
                return AssertionError(sequences.report(finding, hint))
    except Finding as finding:
        return AssertionError(paragraph(f"{finding.verdict.upper()}  {candidate}", finding.reason, finding.hint))
    except NotRun as reason:
        return NotCompared(f"No verdict: {reason}.")
    except UsageError as error:
        return ValueError(str(error))


class _NoCalls(Recorder):
    """A candidate may be any function, so none of its traces has a call that could be changed and made again."""

    def __init__(self) -> None:
        pass

    def origin_of(self, output: object) -> None:
        return None


@dataclass(frozen=True)
class _Compared:
    recorder: Recorder
    reference: Reference
    text: Text
    inputs: Inputs


class _Sequences(CaseSpace):
    """A case is one prompt in one of the candidate's ways to run it."""

    def __init__(self, pair: Sides, text: Text, asked: prompts.Given | None, new_tokens: int) -> None:
        self._sides = pair
        self._text = text
        self._evidence = Evidence(notes=dict.fromkeys(pair.notes))
        effort = Effort(new_tokens=new_tokens, probes_layers=False)
        inputs = Inputs(pair.info, Text() if asked else text, effort, 0, None)
        self._judge = Comparison(_Compared(_NoCalls(), pair.reference, text, inputs), self._evidence)
        self._pool = Pool(self._judge, "The candidate")
        self._uses_own_prompts = asked is None
        given = asked or [tuple(prompt) for prompt in inputs.natural[:_OWN_PROMPTS]]
        self._prompts = prompts.encoded(given, text, inputs, new_tokens)
        require_attention_to_input(pair.reference, inputs)
        self._current_prompt: Tokens = ()
        self._trace: Trace | None = None

    def fixed(self) -> Iterator[Case]:
        ways = range(len(self._sides.candidate.runs))
        return ({"prompt": prompt, "way": way} for prompt in self._prompts for way in ways)

    def run(self, case: Case) -> None:
        self._current_prompt = case["prompt"]
        self._trace = None
        try:
            self._trace = self._sides.candidate.runs[case["way"]](self._current_prompt)
        except NotApplicable as reason:  # another way to run it may still show a difference
            raise NotRun(str(reason)) from reason
        self._judge_trace(self._trace)
        with untouched.own_work(), contextlib.suppress(NotRun):
            self._pool.add(self._judge.comparable(self._trace))

    def conclude(self) -> None:
        self._pool.require_no_bias()

    def agreement(self) -> Agreement:
        evidence = self._evidence
        loop = CaseLoop(evidence, self)
        loop.search()
        if evidence.finding:
            raise evidence.finding
        if refusals := [*map(str, loop.refusals)]:  # only now, since another sequence might have shown a difference
            tried = plural(evidence.cases + len(refusals), "sequence")
            raise NotRun(f"{len(refusals)} of {tried} could not be compared: {'; '.join(dict.fromkeys(refusals))}")
        if evidence.positions < MIN_POSITIONS:
            count = plural(evidence.positions, "position")
            raise NotRun(
                f"only {count} could be compared, and {MIN_POSITIONS} are needed: give longer prompts, or more"
            )
        return Agreement(
            positions=evidence.positions,
            multiple=float(f"{max(evidence.multiples.values()):.3g}"),
            sensitivity=float(f"{statistics.median(evidence.visible_errors):.3g}"),
            notes=tuple(evidence.notes),
        )

    def _judge_trace(self, trace: Trace) -> None:
        try:
            with untouched.own_work():
                self._judge.equal_up_to_rounding([trace])
        except Finding as finding:
            if finding.kind == "floor":  # it is the reference's own, so it says nothing of the candidate
                raise NotRun(f"the reference gives no noise floor. {finding.reason.removesuffix('.')}") from finding
            raise _not_finite(trace) or finding from None
        except NotRun:
            if broken := _not_finite(trace):  # no tie between experts explains that
                raise broken from None
            raise

    def report(self, finding: Finding, hint: str | None) -> str:
        """The message of the assertion that a finding becomes."""
        pair = self._sides
        trace = self._trace
        where = f"{finding.verdict.upper()}  {pair.candidate.name} against {pair.name}  {pair.device} {pair.dtype}"
        prompt = f"prompts[{self._prompts[self._current_prompt]}]"
        if self._uses_own_prompts:
            prompt = "one of inferdiff's own prompts"
        path = trace.path if trace else "the engine"
        generated = trace is not None and "output" in finding.details
        agreed = self._evidence.cases - 1
        if tags.POOLED in finding.tags:
            return paragraph(where, finding.reason, finding.hint, *pair.notes)
        return paragraph(
            where,
            finding.reason,
            hint,
            *pair.notes,
            f"Call: {path} on {prompt}, {plural(len(self._current_prompt), 'token')}",
            f"Prompt: {_clipped(self._text.decode_prompt(self._current_prompt))!r}",
            f"Output: {_clipped(self._text.decode(trace.tokens))!r}" if trace and generated else None,
            f"Before it, {plural(agreed, 'sequence')} agreed." if agreed > 0 else None,
        )


def _not_finite(trace: Trace) -> Finding | None:
    scores = trace.logprobs if trace.logits is None else trace.logits.max(axis=-1)  # a masked logit may be -inf
    if scores is None:
        return None
    wrong = np.flatnonzero(~np.isfinite(scores))
    if not wrong.size:
        return None
    where = f"at {wrong.size} of {plural(len(scores), 'token')}, first at token {wrong[0] + 1}"
    return Finding("scores", f"The candidate's scores are not finite: it gives {scores[wrong[0]]} {where}.")


def _clipped(text: str) -> str:
    return text if len(text) <= _SHOWN else f"...{text[-_SHOWN:]}"
