"""The named assertions that checks end with. Each raises a ``Finding`` that reads like a bug report."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from inferdiff.checks import blame, descriptions
from inferdiff.checks.evidence import Evidence, Unusual
from inferdiff.core.calls import Generate, Search
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.deferral import Deferral
from inferdiff.core.errors import FATAL, IN_THE_SCORES, Breach, Finding, NotRun, Postponed
from inferdiff.core.interfaces import Reference, is_streamed
from inferdiff.core.measure import Measure
from inferdiff.core.recorder import Recorder
from inferdiff.core.trace import Beam, Floats, Forced, Precision, Rescored, Tokens, Trace
from inferdiff.inputs.tokens import Inputs
from inferdiff.judge import calibration, exact, rounding, routing
from inferdiff.judge.floor import EPSILON, Floor, distance, log_softmax, measure_floor, unexplained
from inferdiff.judge.search import Divisor, Found, Step
from inferdiff.models.text import Text

_TIED_EXPERTS = "the engine does not show its routing, and a tie between experts may explain a difference"


class Sides(Protocol):
    """The two sides of a comparison, and what it takes to describe their outputs."""

    @property
    def recorder(self) -> Recorder: ...
    @property
    def reference(self) -> Reference: ...
    @property
    def text(self) -> Text: ...
    @property
    def inputs(self) -> Inputs: ...


class Comparison:
    """An engine, its reference, and the evidence so far."""

    aspect = Aspect.SCORES
    """What the evidence counts its comparisons of scores as."""

    def __init__(self, sides: Sides, evidence: Evidence) -> None:
        self.sides = sides
        self.evidence = evidence
        self._latest: list[Trace] = []

    @property
    def deferral(self) -> Deferral:
        """Decides when the passes of a streamed reference run."""
        reference = self.sides.reference
        return reference.deferral if is_streamed(reference) else Deferral()

    def equal_up_to_rounding(self, traces: Iterable[Trace]) -> None:
        """The scores are the reference's for the same tokens, and greedy choices are its best or tied with it."""
        self._latest = traces = list(traces)
        for number, trace in enumerate(traces, start=1):
            self._log(trace)
            try:
                self._judge(trace, f"Sequence {number} of {len(traces)}: " if len(traces) > 1 else "")
            except Postponed:  # the check goes on, and will run again
                self.evidence.has_unjudged_scores = True

    def ranked(self, beams: Sequence[Trace]) -> None:
        """There are beams, all different, the best first."""
        if broken := exact.broken_ranking(beams):
            raise self.finding("ranking", broken, beams[0]) if beams else Finding("ranking", broken)

    def beams_survive_rescoring(self, searches: Sequence[Sequence[Trace]]) -> None:
        """Each search's beams score what their tokens score. All searches are logged before any can fail."""
        for beams in searches:
            self.ranked(beams)
            self._log(beams[0])
        for beams in searches:
            closely = self._least_trusted(beams)
            for rank, beam in enumerate(beams):
                label = f"Beam {rank + 1} of {len(beams)}: "
                if rank in closely:
                    self._judge(beam, label)
                elif broken := exact.broken_rule(beam):
                    raise self.finding("rule", broken, beam, label=label)

    def same_tokens(self, trace: Trace, plain: Trace, plain_name: str) -> None:
        """Both give the same tokens, up to a choice between two that are tied."""
        self._log(trace)
        rescored, floor = self._judge(trace)
        at = exact.first_difference(trace.tokens, plain.tokens)
        if at is None:
            return
        reason = f"The tokens differ from {plain_name} at token {at + 1}."
        if at < min(len(trace.tokens), len(plain.tokens)):
            if at >= len(rescored.truth):
                return  # past a RoPE switch
            if not exact.same_routes(trace, plain, len(trace.prompt) + len(trace.settings.prefix) + at):
                self._judge(plain)  # each side is right for its own routing, and each routing is a tie
                self.evidence.note(f"Some text differs from {plain_name} after a tie between experts.")
                return
            gap = abs(float(rescored.truth[at, trace.tokens[at]] - rescored.truth[at, plain.tokens[at]]))
            what = f"{reason} The two choices are {gap:.2g} apart in log-probability."
            tie = rounding.measure("choice", gap, floor.token[at], floor, what)
            self.evidence.saw(tie)
            if not tie.exceeded:
                self.evidence.note(f"Some text differs from {plain_name} after a tie between tokens.")
                return
            reason = str(tie)
        raise self.finding("tokens", reason, trace, expected=plain.tokens)

    def same_beams(self, beams: Sequence[Trace], search: Callable[[Step, Beam, Divisor], Found], name: str) -> None:
        """The beams are those that one of our own searches finds on the truth, unless a tie decided."""
        self.beams_survive_rescoring([beams])
        best = beams[0]
        settings = best.settings
        assert isinstance(settings, Beam)
        router_gaps = []

        def step(outputs: Sequence[Tokens]) -> Floats:
            logits, gap = self.sides.reference.next_logits(best.prompt, outputs, settings)
            router_gaps.append(gap)
            return log_softmax(logits)

        outcome = search(step, settings, lambda length: self.sides.recorder.beam_divisor(length, settings))
        actual = {beam.tokens for beam in beams}
        expected = dict(outcome.beams)
        if actual == expected.keys():
            self.evidence.record(Aspect.TOKENS, Against.MODEL, sum(map(len, actual)))
            return
        _, floor = self.rescore(best)
        # The best beam's floor, stretched to the longest sequence that the search considered.
        noise = floor.of_sum((best.score or 0.0) * best.divisor) * settings.new_tokens / len(best.tokens)
        routed_by_a_tie = not settings.allowed and min(router_gaps) < calibration.ROUTER_TIE_ULPS * EPSILON["float32"]
        if outcome.closest <= floor.limit("choice") * noise or routed_by_a_tie:
            raise NotRun("two beams score so alike that rounding decides which is kept")
        missing = next((tokens for tokens in expected if tokens not in actual), None)
        extra = next((beam for beam in beams if beam.tokens not in expected), None)
        reason = f"The engine's {len(actual)} beams are not the {len(expected)} that {name} finds."
        if missing is not None:
            reason += f" It lacks {list(missing)}, which scores {expected[missing]:.4f}."
        if extra is not None:
            reason += f" It has {list(extra.tokens)}, which scores {extra.score:.4f}."
        raise self.finding("search", reason, extra or best, expected=missing)

    def note_crossing(self, trace: Trace) -> None:
        """Measure, without judging it, how far decoding across a RoPE switch is from one pass."""
        if trace.logits is not None:
            error = distance(trace.logits, self.sides.reference.rescore(trace).truth)[-1]
            self.evidence.note(f"After crossing the switch, the logits are {error:.2g} from those of a single pass.")

    @contextlib.contextmanager
    def suspecting(self, control: Callable[[], Iterable[Trace]], hint: str) -> Iterator[None]:
        """On a divergence, run the same input without the feature under test. ``hint`` applies if that is right."""
        self._latest = []
        try:
            yield
        except Finding as finding:
            if finding.kind in IN_THE_SCORES:
                traces = []
                try:
                    traces = list(control())
                    origin = finding.origin
                    # Another prompt's greedy output may have its own fault.
                    if origin and isinstance(origin.call, Search):
                        traces = [traces[origin.row]]
                    of_the_control = Evidence()
                    Comparison(self.sides, of_the_control).equal_up_to_rounding(traces)
                    if not of_the_control.has_unjudged_scores:
                        blame.on_the_feature(finding, hint)
                except Finding:
                    blame.on_the_plain_path(finding, self.sides.reference, self._latest, traces)
                except NotRun:
                    pass
            raise
        if self.evidence.has_unjudged_scores and self.deferral.is_recording:
            with contextlib.suppress(Finding, NotRun):  # it is on the tape, for the run that needs it
                list(control())

    def builds_on(self, control: Generate, name: str) -> None:
        """Raises ``NotRun`` if ``control``, the path below the one under test, is wrong. Its own check reports that."""
        try:
            Comparison(self.sides, Evidence()).equal_up_to_rounding(self.sides.recorder.recent_or_run(control))
        except Finding as finding:
            if finding.kind in FATAL:
                raise
            raise NotRun(f"{name} fails already, so this check would only repeat that finding") from finding

    def rescore(self, trace: Trace, of: Trace | None = None) -> tuple[Rescored, Floor]:
        """The reference's logits for a trace, and its noise floor. If it is only a head, ``of`` is the whole trace."""
        rescored = self.sides.reference.rescore(trace)
        with np.errstate(invalid="ignore", over="ignore"):
            floor = measure_floor(rescored)
        if reason := unexplained(rescored, floor):
            if trace.precision != Precision.plain(trace.precision.weights):
                raise NotRun(
                    "this precision moves the model's logits so far that a fault could not be told from rounding"
                )
            raise self.finding("floor", reason, of or trace)
        return rescored, floor

    def floor_with_flips(self, trace: Trace) -> Floor:
        """For an engine that hides its routing: the floor, with what other choices among tied experts can add."""
        rescored, floor = self.rescore(trace)
        self.evidence.note("The engine does not show its routing, so the floor allows for flips of tied experts.")
        other = self.sides.reference.rescore(replace(trace, routes=routing.flipped(rescored, floor)))
        return routing.with_flips(floor, rescored, other)

    def finding(
        self,
        kind: str,
        what: Measure | Breach | str,
        trace: Trace,
        expected: Sequence[int] | None = None,
        label: str = "",
    ) -> Finding:
        """The finding of a wrong trace. ``expected`` is what the other side produced, if it produced other tokens."""
        finding = Finding(kind, what, label)
        descriptions.add_output(finding, self.sides.text, trace, expected)
        self.explain(finding, trace)
        if origin := self.sides.recorder.origin_of(trace):
            expected_tokens = None if expected is None else tuple(expected)
            finding.origin = replace(origin, measure=finding.measure, expected=expected_tokens)
            prompts = origin.call.arguments.get("prompts", ())
            if len(prompts) > 1:
                finding.details["batch"] = [self.sides.text.decode_prompt(prompt) for prompt in prompts]
        return finding

    def explain(self, finding: Finding, trace: Trace) -> None:
        """Add what the model's files tell of the cause, where there are any."""

    def _judge(self, trace: Trace, label: str = "") -> tuple[Rescored, Floor]:
        self.evidence.paths[trace.path] = None
        if not trace.tokens:
            raise self.finding("rule", Breach("no-output", "The engine generated nothing."), trace, label=label)
        comparable = self.comparable(trace)
        rescored, floor = self.rescore(comparable, of=trace)
        measures = list(rounding.measures(comparable, rescored, floor))
        self.evidence.record(self.aspect, Against.MODEL, len(comparable.tokens))
        self.evidence.measured(measures)
        if wrong := [measure for measure in measures if measure.exceeded]:
            if trace.routes is None and rounding.routed_by_a_tie(rescored, floor):
                beyond = rounding.measures(comparable, rescored, self.floor_with_flips(comparable))
                wrong = [measure for measure in beyond if measure.exceeded]
                if not wrong:
                    raise NotRun(_TIED_EXPERTS)
            # The reference takes the trace's side at every tie, so it shares any loop that follows from one.
            left_at = next((measure.position for measure in wrong if measure.kind == "choice"), None)
            expected = None if left_at is None else self.continued(trace, left_at)
            kind = "scores" if wrong[0].by_position else wrong[0].kind
            raise self.finding(kind, wrong[0], trace, expected, label)
        if broken := exact.broken_rule(trace):
            raise self.finding("rule", broken, trace, label=label)
        if not floor.is_fine:  # in float32, all errors within the limits are harmless
            for measure in measures:
                if measure.multiple > calibration.UNUSUAL.get(measure.kind, math.inf):
                    self.evidence.keep_unusual(Unusual(self.sides.reference, comparable, measure.multiple))
        return rescored, floor

    def _least_trusted(self, beams: Sequence[Trace]) -> set[int]:
        """The ranks to judge closely: the best beam, and those furthest from a batched pass of the truth over all."""
        count = self.sides.inputs.effort.rescored_beams
        if len(beams) <= count:
            return set(range(len(beams)))
        totals = self.sides.reference.totals(beams[0].prompt, [beam.tokens for beam in beams], beams[0].settings)
        errors = [abs((beam.score or 0.0) * beam.divisor - total) for beam, total in zip(beams, totals, strict=True)]
        furthest = np.argsort(errors[1:])[::-1] + 1  # NaN sorts last, so it comes first
        return {0, *furthest[: count - 1].tolist()}

    def comparable(self, trace: Trace) -> Trace:
        """The part of a trace that one pass can reproduce: the steps before RoPE changed its frequencies."""
        switch = self.sides.inputs.info.rope_switch
        if switch is None or isinstance(trace.settings, Forced):
            return trace
        steps = switch.comparable_steps(len(trace.prompt) + len(trace.settings.prefix), len(trace.tokens))
        if steps == len(trace.tokens):
            return trace
        self.evidence.note(f"RoPE changes past {switch.length:,} tokens; steps after a change were not compared.")
        return trace.head(steps)

    def continued(self, trace: Trace, position: int) -> Tokens:
        """The reference's own greedy output, from where the trace left it.

        A streamed reference gives one token of it, since each further one would take a sweep.
        """
        tokens = trace.tokens[:position]
        if is_streamed(self.sides.reference):
            following = self.sides.reference.rescore(self.comparable(trace)).truth[position : position + 1]
            return (*tokens, *following.argmax(axis=-1).tolist())
        settings = trace.settings
        while len(tokens) < settings.new_tokens and not set(tokens[-1:]) & set(settings.end_tokens):
            logits, _ = self.sides.reference.next_logits(trace.prompt, [tokens], settings)
            tokens += (int(logits.argmax()),)
        return tokens

    def _log(self, trace: Trace) -> None:
        if not isinstance(trace.settings, Forced):
            self.evidence.generations.append(descriptions.generation(self.sides.text, trace))
