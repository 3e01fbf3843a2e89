"""Keep a server under mixed load, and hold its answers to the same few probes against those that it gave at first."""

from __future__ import annotations

import contextlib
import itertools
import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from inferdiff.checks import descriptions
from inferdiff.checks.case_space import Attempt, Case, CaseSpace
from inferdiff.checks.itself import floor, language, paths
from inferdiff.checks.itself.writing import writer_if_any
from inferdiff.checks.judge import Judge
from inferdiff.checks.traffic import Sizes, at_most
from inferdiff.core.budget import Budget
from inferdiff.core.calls import ScheduledRequest
from inferdiff.core.compared import MIN_POSITIONS, Against, Aspect
from inferdiff.core.errors import Crash, Finding, NoOutput, NoTime, NotRun, UsageError
from inferdiff.core.listed_scores import Pairs, until_they_part
from inferdiff.core.serving import Reply, Server
from inferdiff.core.trace import Greedy, Tokens
from inferdiff.core.traffic import Traffic
from inferdiff.judge import calibration, drift, variation

DEFAULT_MINUTES = 10.0
_REQUESTS = "requests"
"""The only key of a stored case: after how many requests the soak ends."""
_PROBES = 8
_AT_ONCE = 4
"""Probes in each round. Two further requests sample and hang up."""
_FEWEST_ROUNDS = 2
_FIRST_ANSWERS = 3
"""Each probe is first asked so often, so that one wrong answer does not become the standard."""
_MOST_A_SECOND = 50
_LONGEST = 96
_STEPS = MIN_POSITIONS
_WHAT = "Its log-probabilities differ from those that the same probe got at the start"


def traffic(sizes: Sizes) -> Traffic:
    requests = math.ceil(60 * _MOST_A_SECOND * (sizes.minutes or DEFAULT_MINUTES))
    at_first = _PROBES * _FIRST_ANSWERS + _FEWEST_ROUNDS * (_AT_ONCE + 2)
    return at_most(at_first + requests, tokens=_LONGEST + 2 * _STEPS) + floor.TRAFFIC + language.TRAFFIC


@dataclass
class _Answer:
    """One reply to a probe, judged."""

    probe: int
    requests: int
    """How many requests the soak had sent before the round of this one."""
    minutes: float
    gap: float
    """The median, at the positions that it shares with the probe's first answer."""
    fault: str | None
    """A sentence on what is wrong with it."""
    reply: Reply | None
    """It is kept only if it may be wrong."""


class Soak(CaseSpace):
    """The fixed case goes on for ``--minutes``. A stored one sends as many requests as its finding took."""

    def __init__(self, judge: Judge, server: Server) -> None:
        self._judge = judge
        self._server = server

    def takes(self, case: Case) -> bool:
        return case.keys() == {_REQUESTS} and type(case[_REQUESTS]) is int

    def fits(self, case: Case) -> bool:
        return False  # an earlier run's case is only a shorter soak

    def shrink(self, finding: Finding, attempt: Attempt, budget: Budget) -> Finding:
        return finding  # each try would be another soak, of a server that may have drifted for good

    def run(self, case: Case) -> None:
        soak = _Soaking(self._judge, self._server)
        try:
            soak.run(self._end_of(case, soak))
        except Finding as finding:
            finding.input = {_REQUESTS: soak.requests}
            if isinstance(finding, Crash):
                finding.reason += f" That was after {soak.requests:,} requests and {soak.minutes:.1f} minutes."
            raise

    def _end_of(self, case: Case, soak: _Soaking) -> Callable[[], bool]:
        evidence = self._judge.evidence
        if case:
            return lambda: soak.requests >= case[_REQUESTS]
        if self._judge.subject.options.minutes:
            return evidence.time_is_up
        evidence.note(f"Without --minutes, a soak takes {DEFAULT_MINUTES:g} minutes.")
        return lambda: soak.minutes >= DEFAULT_MINUTES


class _Soaking:
    def __init__(self, judge: Judge, server: Server) -> None:
        self._judge = judge
        self._server = server
        self._inputs = judge.subject.inputs
        self._random = random.Random(f"{self._inputs.seed}/soak")
        self._started = time.monotonic()
        self._sent_before = server.requests_sent()
        self._floor = floor.least_of(server)
        self._standards: list[Reply] = []
        """For each probe, the answer that later ones are held against."""
        self._answers: list[_Answer] = []
        self._latest: dict[int, _Answer] = {}
        self._overlapped = False

    @property
    def requests(self) -> int:
        return self._server.requests_sent() - self._sent_before

    @property
    def minutes(self) -> float:
        return (time.monotonic() - self._started) / 60

    def run(self, is_over: Callable[[], bool]) -> None:
        self._start()
        try:
            self._send_rounds(is_over)
        except NoTime:
            pass
        except (NotRun, UsageError):
            if not any(answer.fault for answer in self._answers):
                raise
        self._conclude()

    def _send_rounds(self, is_over: Callable[[], bool]) -> None:
        self._answers = [answer for answer in self._answers if answer.fault]  # right ones would hide a fault of load
        requests_before = self.requests
        minutes_before = self.minutes
        for _ in range(_FEWEST_ROUNDS):
            self._send_a_round()
        self._judge.evidence.time_limit.enforce()
        while not is_over() and not drift.is_described([bool(answer.fault) for answer in self._answers]):
            ahead = (self.requests - requests_before) / _MOST_A_SECOND - 60 * (self.minutes - minutes_before)
            time.sleep(max(0.0, ahead))
            self._send_a_round()

    def _start(self) -> None:
        """A server that is broken from the start would agree with itself, so it must first make sense."""
        try:
            language.reads_as_language(self._judge, self._server)
        except NotRun as reason:
            self._judge.evidence.note(f"A fault from the very start would not show, since {reason}.")
        self._floor = floor.floor_of(self._judge.subject, self._server)
        floor.require_usable(self._floor)
        for prompt in self._probes():
            requests = self.requests
            with contextlib.suppress(NoOutput):
                replies = self._server.generate(_FIRST_ANSWERS * [prompt], Greedy(_STEPS))
                self._standards.append(_most_typical(replies))
                for reply in replies:
                    if reply is not self._standards[-1]:
                        self._judge_answer(len(self._standards) - 1, reply, requests)
        if len(self._standards) < _AT_ONCE:
            raise NotRun("too few of the probes get any output")

    def _probes(self) -> list[Tokens]:
        """Half are lists to copy, whose next token is nearly certain. The rest are text, of which two start alike."""
        longest = min(_LONGEST, self._inputs.longest // 2)
        writer = writer_if_any(self._judge.subject)
        if writer is None:
            return [tuple(self._inputs.prompt(longest // (1 + number), 300 * number)) for number in range(_PROBES)]
        opening = language.opening_of_language(self._judge, writer, self._server)
        texts = [writer.start_of_a_text(0)[:longest], writer.start_of_a_text(0)[: 2 * longest // 3]]
        texts += [writer.start_of_a_text(1)[:24], writer.start_of_a_text(2)[:8]]
        for number in range(_PROBES - len(texts)):
            heading, words = writer.word_list(_STEPS + 3, number)
            texts.append([*heading, *words, *heading, *words[:3]])
        return [(*opening, *tokens) for tokens in texts]

    def _send_a_round(self) -> None:
        draw = self._random
        probes = draw.sample(range(len(self._standards)), _AT_ONCE)
        requests = [
            ScheduledRequest(self._standards[probe].prompt, _STEPS, draw.uniform(0, 0.02), streamed=draw.random() < 0.5)
            for probe in probes
        ]
        requests.append(replace(self._other_request(), sampled=True))
        if self._server.info.traits.survives_hanging_up:
            requests.append(replace(self._other_request(), hang_up=draw.randint(1, 4)))
        sent = self.requests
        result = self._server.schedule(requests)
        self._overlapped |= result.overlapped
        for probe, reply in zip(probes, result.replies, strict=False):
            self._judge_answer(probe, reply, sent)

    def _other_request(self) -> ScheduledRequest:
        length = self._random.randint(2, min(_LONGEST // 3, self._inputs.longest // 2))
        prompt = self._inputs.prompt(length, self._random.randrange(1 << 16))
        return ScheduledRequest(tuple(prompt), self._random.randint(1, 2 * _STEPS))

    def _judge_answer(self, probe: int, reply: Reply | None, requests: int) -> None:
        answer = _Answer(probe, requests, self.minutes, math.inf, None, reply)
        if reply is None:
            # A text-only server names no token that ends the text. That is a fault only where it was no near tie.
            standard = self._standards[probe]
            assert standard.logprobs is not None
            if standard.logprobs[0] < calibration.NEARLY_CERTAIN:
                return
            answer.fault = "It has no output, where the first token was nearly certain at the start."
        else:
            pairs = until_they_part(self._standards[probe], reply)
            answer.gap = float(np.median(variation.gaps(pairs)))
            answer.fault = self._fault_of(reply, pairs)
        if not answer.fault and not self._is_large(answer.gap):
            answer.reply = None
        self._answers.append(answer)
        self._latest[probe] = answer
        self._judge_together()

    def _fault_of(self, reply: Reply, pairs: Pairs) -> str | None:
        evidence = self._judge.evidence
        evidence.record(Aspect.SCORES, Against.ITSELF, len(pairs))
        evidence.paths[reply.path] = None
        if contradiction := paths.contradiction(reply):
            return contradiction.sentence
        pairs = pairs + paths.further_pairs(self._server, reply, pairs, self._floor)
        measures = variation.own_measures(pairs, self._floor, _WHAT)
        evidence.measured(measures)
        return next((str(measure) for measure in measures if measure.exceeded), None)

    def _judge_together(self) -> None:
        """A server that has drifted for good leaves each standard at once, and then agrees with its own plain requests.

        One position of one probe proves nothing, but the latest answers of all probes do.
        """
        far = [answer for answer in self._latest.values() if self._is_large(answer.gap)]
        if 2 * len(far) > len(self._standards):
            for answer in far:
                answer.fault = answer.fault or f"{_WHAT} by {answer.gap:.2g}, and so do those of most other probes."

    def _is_large(self, gap: float) -> bool:
        return not gap <= calibration.LIMITS["own/median"][1] * self._floor

    def _conclude(self) -> None:
        answers = self._answers
        evidence = self._judge.evidence
        evidence.cases = len(answers)
        if not self._overlapped:
            evidence.note("The requests were not seen to overlap.")
        course = drift.drift_of([bool(answer.fault) for answer in answers])
        if len(answers) < _AT_ONCE and course is None:
            raise NotRun("under load, too few of the probes get any output")
        if course is None:
            evidence.summary = (
                f"Over {self.requests:,} requests in {self.minutes:.1f} minutes, all {len(answers):,} answers to "
                f"probes agree with the first ones. {evidence.what_would_show}"
            )
            return
        raise self._finding(course, answers[course.first])

    def _finding(self, course: drift.Drift, first: _Answer) -> Finding:
        count = f"{course.wrong:,} of {course.judged:,} answers to probes were wrong"
        if course.began_later:
            reason = f"The server began to drift after {first.requests:,} requests. From then on, {count}."
        elif 2 * course.wrong > course.judged:
            reason = f"Under mixed load, {count}."
        elif course.wrong > 1:
            reason = f"Under mixed load, {count}: about one in {round(course.judged / course.wrong):,}."
        else:
            reason = f"Under mixed load, one of {course.judged:,} answers to probes was wrong."
        finding = Finding("unstable", f"{reason} The first: {first.fault}")
        if course.began_later:
            finding.tags.add("began-later")
        finding.hint = f"The first wrong answer came after {first.requests:,} requests and {first.minutes:.1f} minutes."
        if course.began_later:
            finding.hint += " Start the server again before a replay, since a soak trusts its first answers."
        if first.reply:
            expected = self._standards[first.probe].tokens
            descriptions.add_output(finding, self._judge.subject.text, first.reply, expected)
        return finding


def _most_typical(replies: Sequence[Reply]) -> Reply:
    """The reply that is nearest to one of the others."""

    def distance(pair: tuple[Reply, Reply]) -> float:
        return float(variation.gaps(until_they_part(*pair)).max())

    return min(itertools.combinations(replies, 2), key=distance)[0]
