"""The named assertions that checks end with. Each raises a ``Finding`` that reads like a bug report."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from inferdiff.errors import Finding, NotRun
from inferdiff.harness.evidence import Evidence, finite
from inferdiff.harness.subject import Subject
from inferdiff.judge import calibration, exact, rounding
from inferdiff.judge.floor import EPSILON, Floor, distance, log_softmax, measure_floor, unexplained
from inferdiff.judge.repetition import Repetition, measure_repetition, new_flags
from inferdiff.judge.search import Divisor, Found, Step
from inferdiff.trace import Beam, Floats, Forced, Rescored, Tokens, Trace

_SHOWN_PROMPT = 240
"""Characters, from the end."""


class Judge:
    def __init__(self, subject: Subject, evidence: Evidence) -> None:
        self.subject = subject
        self.evidence = evidence

    def equal_up_to_rounding(self, traces: Iterable[Trace]) -> None:
        """The scores are the reference's for the same tokens, and greedy choices are its best or tied with it."""
        traces = list(traces)
        for number, trace in enumerate(traces, start=1):
            self._log(trace)
            self._judge(trace, f"Sequence {number} of {len(traces)}: " if len(traces) > 1 else "")

    def beams_survive_rescoring(self, beams: Sequence[Trace]) -> None:
        """As above for one prompt's beams: the best few and the last, since rescoring all of 100 is slow."""
        self.ranked(beams)
        self._log(beams[0])
        self._judge_beams(beams)

    def ladder(self, rungs: Sequence[Sequence[Trace]]) -> None:
        """As above for several widths. All are logged first, since the report shows them side by side."""
        for beams in rungs:
            self.ranked(beams)
            self._log(beams[0])
        for beams in rungs:
            self._judge_beams(beams)

    def ranked(self, beams: Sequence[Trace]) -> None:
        """There are beams, all different, the best first."""
        if broken := exact.broken_ranking(beams):
            raise self.finding("ranking", broken, beams[0] if beams else None)

    def _judge_beams(self, beams: Sequence[Trace]) -> None:
        for rank, beam in enumerate(beams, start=1):
            if rank < self.subject.inputs.effort.rescored_beams or rank == len(beams):
                self._judge(beam, f"Beam {rank} of {len(beams)}: ")
            elif broken := exact.broken_rule(beam):
                raise self.finding("rule", f"Beam {rank} of {len(beams)}: {broken}", beam)

    def same_tokens(self, trace: Trace, plain: Trace, plain_name: str) -> None:
        """Both give the same tokens, up to a choice between two that are tied."""
        self._log(trace)
        judged = self._judge(trace)
        at = exact.first_difference(trace.tokens, plain.tokens)
        if at is None:
            return
        reason = f"The tokens differ from {plain_name} at token {at + 1}."
        if at < min(len(trace.tokens), len(plain.tokens)):
            rescored, floor = judged
            if at >= len(rescored.truth):
                return  # past a RoPE switch
            if not exact.same_routes(trace, plain, len(trace.prompt) + len(trace.settings.prefix) + at):
                self._judge(plain)  # each side is right for its own routing, and each routing is a tie
                self.evidence.note(f"Some text differs from {plain_name} after a tie between experts.")
                return
            gap = abs(float(rescored.truth[at, trace.tokens[at]] - rescored.truth[at, plain.tokens[at]]))
            what = f"{reason} The two choices are {gap:.2g} apart in log-probability."
            tie = rounding.Measure("choice", gap / floor.token[at], calibration.TIE, floor.token[at], what, at)
            self.evidence.saw(tie)
            if not tie.exceeded:
                self.evidence.note(f"Some text differs from {plain_name} after a tie between tokens.")
                return
            reason = str(tie)
        raise self.finding("tokens", reason, trace, expected=plain.tokens)

    def same_beams(self, beams: Sequence[Trace], search: Callable[[Step, Beam, Divisor], Found], name: str) -> None:
        """The beams are those that one of our own searches finds on the truth, unless a tie decided."""
        self.beams_survive_rescoring(beams)
        best, reference = beams[0], self.subject.reference
        settings = best.settings
        assert isinstance(settings, Beam)
        router_gaps = []

        def step(outputs: Sequence[Tokens]) -> Floats:
            logits, gap = reference.next_logits(best.prompt, outputs, settings)
            router_gaps.append(gap)
            return log_softmax(logits)

        found = search(step, settings, lambda length: self.subject.engine.beam_divisor(length, settings))
        theirs, ours = {beam.tokens for beam in beams}, dict(found.beams)
        if theirs == ours.keys():
            # Our search has scored every beam, so rescore the one whose score is furthest from ours.
            furthest = max(beams, key=lambda beam: abs((beam.score or 0.0) - ours[beam.tokens]) * beam.divisor)
            self._judge(furthest, f"Beam {beams.index(furthest) + 1} of {len(beams)}: ")
            return
        # The floor of the best beam, stretched to the longest that the search considered.
        noise = (
            self.rescore(best)[1].of_sum((best.score or 0.0) * best.divisor) * settings.new_tokens / len(best.tokens)
        )
        routed_by_a_tie = not settings.allowed and min(router_gaps) < calibration.ROUTER_TIE_ULPS * EPSILON["float32"]
        if found.closest <= calibration.TIE * noise or routed_by_a_tie:
            raise NotRun("a tie within the noise floor decided the search")
        missing = [tokens for tokens in ours if tokens not in theirs]
        extra = [beam for beam in beams if beam.tokens not in ours]
        parts = [f"The engine's {len(theirs)} beams are not the {len(ours)} that {name} finds."]
        parts += [f"It lacks {list(tokens)}, which scores {ours[tokens]:.4f}." for tokens in missing[:1]]
        parts += [f"It has {list(beam.tokens)}, which scores {beam.score:.4f}." for beam in extra[:1]]
        raise self.finding("search", " ".join(parts), (extra or beams)[0], expected=next(iter(missing), None))

    def no_new_repetition(self, trace: Trace) -> None:
        """Degenerate output is a finding only where the reference does not produce it too.

        The reference takes the trace's side at every tie. Otherwise a healthy tie that leads into one of the model's
        own loops would count against the engine.
        """
        signs = self._repetition(trace.tokens, trace)
        if not signs.flags:
            return
        comparable = self._comparable(trace)
        rescored, floor = self.rescore(comparable)
        choice = next(each for each in rounding.measures(comparable, rescored, floor) if each.kind == "choice")
        if choice.exceeded and choice.position is not None:
            expected = self._continue(trace, choice.position)
            if flags := new_flags(signs, self._repetition(expected, trace)):
                self._log(trace)
                reason = f"The output is degenerate ({', '.join(flags)}), and the reference's is not. {choice}"
                raise self.finding("repetition", reason, trace, expected=expected)

    def note_crossing(self, trace: Trace) -> None:
        """Measure, without judging it, how far decoding across a RoPE switch is from one pass."""
        if trace.logits is not None:
            error = distance(trace.logits, self.subject.reference.rescore(trace).truth)[-1]
            self.evidence.note(f"After crossing the switch, the logits are {error:.2g} from those of a single pass.")

    @contextlib.contextmanager
    def suspecting(self, control: Callable[[], Iterable[Trace]], hint: str) -> Iterator[None]:
        """On a divergence, run the same input without the feature under test. ``hint`` applies if that is right."""
        try:
            yield
        except Finding as finding:
            if finding.kind in ("scores", "beam-score", "choice"):
                try:
                    Judge(self.subject, Evidence()).equal_up_to_rounding(control())
                    finding.hint = hint
                except Finding:
                    finding.hint = "The same input is also wrong without this feature, so the cause lies deeper."
                except NotRun:
                    pass
            raise

    def rescore(self, trace: Trace) -> tuple[Rescored, Floor]:
        rescored = self.subject.reference.rescore(trace)
        with np.errstate(invalid="ignore", over="ignore"):
            floor = measure_floor(rescored)
        if reason := unexplained(rescored, floor):
            raise self.finding("floor", reason, trace)
        return rescored, floor

    def finding(self, kind: str, reason: str, trace: Trace | None, expected: Sequence[int] | None = None) -> Finding:
        finding = Finding(kind, reason)
        if trace is not None:
            decode = self.subject.text.decode
            finding.details = {
                "call": f"{trace.settings} on a prompt of {len(trace.prompt)} token{'s' * (len(trace.prompt) > 1)}",
                "prompt": self._shown_prompt(trace),
                "tokens": list(trace.tokens),
            }
            if not isinstance(trace.settings, Forced):
                finding.details["output"] = decode(trace.tokens)
            if expected is not None:
                finding.details["expected"] = decode(expected)
        return finding

    def _judge(self, trace: Trace, label: str = "") -> tuple[Rescored, Floor]:
        self.evidence.paths[trace.path] = None
        if not trace.tokens:
            raise self.finding("rule", f"{label}The engine generated nothing.", trace)
        comparable = self._comparable(trace)
        rescored, floor = self.rescore(comparable)
        measures = list(rounding.measures(comparable, rescored, floor))
        self.evidence.positions += len(comparable.tokens)
        by_position = [each.limit * each.floor for each in measures if "/" in each.kind]
        self.evidence.visible_errors.append(min(by_position or [each.limit * each.floor for each in measures]))
        for measure in measures:
            self.evidence.saw(measure)
        if wrong := next((measure for measure in measures if measure.exceeded), None):
            raise self.finding("scores" if "/" in wrong.kind else wrong.kind, f"{label}{wrong}", trace)
        if broken := exact.broken_rule(trace):
            raise self.finding("rule", f"{label}{broken}", trace)
        return rescored, floor

    def _comparable(self, trace: Trace) -> Trace:
        """The part of a trace that one pass can reproduce: the steps before RoPE changed its frequencies."""
        switch = self.subject.engine.info.rope_switch
        if switch is None or isinstance(trace.settings, Forced):
            return trace
        given = len(trace.prompt) + len(trace.settings.prefix)
        steps = switch.comparable_steps(given, len(trace.tokens))
        if steps == len(trace.tokens):
            return trace
        self.evidence.note(f"RoPE changes past {switch.length:,} tokens; steps after a change were not compared.")
        return trace.head(steps)

    def _continue(self, trace: Trace, position: int) -> Tokens:
        """The reference's own greedy output, from where the trace left it."""
        tokens, settings = trace.tokens[:position], trace.settings
        while len(tokens) < settings.new_tokens and not set(tokens[-1:]) & set(settings.end_tokens):
            tokens += (int(self.subject.reference.next_logits(trace.prompt, [tokens], settings)[0].argmax()),)
        return tokens

    def _repetition(self, tokens: Tokens, trace: Trace) -> Repetition:
        ended = bool(tokens) and tokens[-1] in trace.settings.end_tokens
        text = self.subject.text
        body = text.decode(tokens[:-1] if ended else tokens)
        return measure_repetition(body, control_tokens=text.control_tokens, cut_off=not ended)

    def _shown_prompt(self, trace: Trace) -> str:
        text = self.subject.text.decode((*trace.prompt, *trace.settings.prefix))
        return text if len(text) <= _SHOWN_PROMPT else f"\u2026{text[-_SHOWN_PROMPT:]}"

    def _log(self, trace: Trace) -> None:
        if isinstance(trace.settings, Forced):
            return
        generation: dict[str, Any] = {
            "prompt": self._shown_prompt(trace),
            "text": self.subject.text.decode(trace.tokens),
            "width": trace.settings.width if isinstance(trace.settings, Beam) else None,
            "score": finite(trace.score),
            "repetition": asdict(self._repetition(trace.tokens, trace)),
        }
        self.evidence.generations.append(generation)
