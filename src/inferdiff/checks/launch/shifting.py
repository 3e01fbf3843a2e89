"""A reply that outgrows the context. The server drops some early tokens, and moves the keys of all later ones.

No prompt gives exactly that cache, since the tokens that stay have seen those that go. So the prompt has one stretch
twice, and the server is asked to drop one copy. What the copy does to the scores before the shift is the floor.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import cast

import numpy as np

from inferdiff.checks.evidence import Evidence
from inferdiff.checks.judge import Judge
from inferdiff.checks.launch import readings
from inferdiff.checks.launch.paths import Material
from inferdiff.checks.launch.readings import Sample
from inferdiff.checks.subject import Subject
from inferdiff.checks.traffic import Sizes, at_most
from inferdiff.core import tags
from inferdiff.core.compared import MIN_POSITIONS, Against, Aspect
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.launch import Launch, Use
from inferdiff.core.measure import Measure
from inferdiff.core.results import TESTED_FLAGS
from inferdiff.core.serving import SHIFT, Server
from inferdiff.core.trace import Floats, Greedy, Tokens
from inferdiff.core.traffic import Traffic
from inferdiff.inputs.effort import longest_in_a_plain_run
from inferdiff.judge import calibration, plain_run

_STEPS = 24
"""So many tokens are decoded before the shift, and as many after it."""
_PROMPTS = 3
"""A reply may end before the context is full. So many prompts are tried."""
_LEAST_CONTEXT = 3 * SHIFT + _STEPS
_WHAT = "After a shift of the context"


def of_the_run(judge: Judge) -> ShiftedContext:
    return judge.subject.memo.get("the shifted context", lambda: ShiftedContext(judge.subject))


def most_traffic(size: Sizes) -> Traffic:
    """Each position takes a request with its whole prompt."""
    return at_most(_PROMPTS + 2 * _STEPS + 1, tokens=size.within_context(longest_in_a_plain_run(size.profile)))


class ShiftedContext:
    """Both sides come from one server, because each command may fill its context at another length."""

    def __init__(self, subject: Subject) -> None:
        assert subject.commands
        self._commands = subject.commands
        self._server = cast(Server, subject.engine)
        self._material = Material(subject)
        self._longest = longest_in_a_plain_run(subject.options.profile)
        self._found: Measure | None = None

    def loses_only_what_it_drops(self, evidence: Evidence) -> None:
        self._compare(self._commands.tested, self._commands.resume, evidence)

    def does_so_with_the_lossy_flags(self, evidence: Evidence) -> None:
        """A quantized cache is shifted by other code."""
        launch = self._commands.with_losses
        try:
            self._compare(launch, functools.partial(self._commands.start, launch, "your command"), evidence)
        except Finding as finding:
            finding.tags.add(tags.LOSSY_FLAGS)
            raise

    def _compare(self, launch: Launch, start: Callable[[], None], evidence: Evidence) -> None:
        if not self._commands.is_trying:
            self._found = None
        if not launch.shifts_its_context:
            if self._commands.is_trying:  # no reply can have the fault
                return
            raise NotRun("an earlier finding has taken the shift of the context out of the command")
        start()
        before, after = self._errors()
        info = self._server.info
        noise = plain_run.noise_of(before, before, info.precision, is_dense=info.is_dense)
        measures = plain_run.measures([after], noise.widened(calibration.SHIFTED_CONTEXT), _WHAT, self._found)
        evidence.record(Aspect.SCORES, Against.ITSELF, len(after))
        evidence.measured(measures)
        evidence.details[TESTED_FLAGS] = [setting.name for setting in launch.settings if setting.use == Use.OVERFLOW]
        if wrong := plain_run.first_exceeded(measures, len(after)):
            self._found = self._found or wrong
            finding = Finding("scores", wrong)
            finding.hint = "That is far more than the dropped tokens mattered before the shift, which sets this floor."
            raise finding

    def _errors(self) -> tuple[Floats, Floats]:
        """How far a reply's scores are from those after the shorter prompt: before the shift, and after it."""
        for shorter in itertools.islice(self._material.any_length(self._room(), salt=30), _PROMPTS):
            [reply] = self._server.generate([_with_a_copy(shorter)], Greedy(2 * _STEPS))
            if len(reply.tokens) < 2 * _STEPS:
                continue
            actual = readings.until_it_parts(reply, reply.tokens, 0)
            for index in reply.asked_apart:  # such scores do not come from the shifted cache
                actual.pop(index, None)
            expected = readings.scores_of_given_tokens(self._server, Sample(shorter, reply.tokens))
            [pairs] = readings.paired([expected], [actual])
            before = [readings.error(*pair) for index, pair in pairs.items() if index < _STEPS]
            after = [readings.error(*pair) for index, pair in pairs.items() if index >= _STEPS]
            if min(len(before), len(after)) >= MIN_POSITIONS:
                return np.array(before), np.array(after)
        raise NotRun("no reply went on past the end of the context, which the server may not shift for this model")

    def _room(self) -> int:
        """The length of the shorter prompt, under the command that is running."""
        context = self._server.info.stated_context or 0
        if context < _LEAST_CONTEXT:
            raise NotRun(f"a shift is tested only in a context of {_LEAST_CONTEXT} tokens or more")
        if context > self._longest and not self._commands.is_trying:
            raise NotRun(f"a shift is tested only if a request's context is at most {self._longest:,} tokens")
        return context - _STEPS - SHIFT


def _with_a_copy(tokens: Tokens) -> Tokens:
    """The tokens with their second stretch twice. The same ones stay if a server keeps one more, for its BOS token."""
    return (*tokens[: 2 * SHIFT], *tokens[SHIFT:])
