"""The user's command against the plain run: the same program with its optimisations off, fed the same tokens."""

from __future__ import annotations

import math
from typing import Any, TypeVar, cast

import numpy as np

from inferdiff.checks.descriptions import end_of_a_prompt
from inferdiff.checks.evidence import Evidence
from inferdiff.checks.judge import Judge
from inferdiff.checks.launch import readings, showing, templates
from inferdiff.checks.launch.paths import PATHS, Material
from inferdiff.checks.launch.readings import Given, Path, Position, Readable, Reading, Readings, by_position
from inferdiff.checks.subject import Subject
from inferdiff.core import tags
from inferdiff.core.compared import MIN_POSITIONS, Against, Aspect
from inferdiff.core.errors import Finding, NoTime, NotRun
from inferdiff.core.launch import Role
from inferdiff.core.listed_scores import Scores
from inferdiff.core.measure import Measure
from inferdiff.core.probe import PROBE
from inferdiff.core.results import PLAIN_SCORES, SHARED_FLAGS
from inferdiff.core.serving import Server
from inferdiff.core.trace import Floats, Tokens
from inferdiff.judge import calibration, plain_run
from inferdiff.judge.intervals import Estimate, mean_of

T = TypeVar("T")
_SHORT = ("text", "decoding")
_FOR_THE_FLOOR = (*_SHORT, "long")
_RACES = 4
_A_TIE = 0.02
"""Perplexities that differ by less than this share name no side, however narrow their interval."""
_NO_ERRORS = np.array([])


def of_the_run(judge: Judge) -> AgainstThePlainRun:
    """The one comparison that all checks of a run share, so that the server is started as seldom as can be."""
    return judge.subject.memo.get("the plain run", lambda: AgainstThePlainRun(judge.subject))


class AgainstThePlainRun:
    """Only one server runs at a time. So the first check reads every path from a command, before the next starts."""

    def __init__(self, subject: Subject) -> None:
        self._server = cast(Server, subject.engine)
        assert subject.commands
        self._commands = subject.commands
        self._text = subject.text
        self._is_narrowed = bool(subject.options.checks)
        material = Material(subject)
        self._paths = {name: make(material) for name, make in PATHS.items()}
        self._templates = templates.Templates()
        self._readings = Readings(self._server, self._commands)
        self._floor_errors: dict[Path, Floats] = {}
        self._found: dict[Path, Measure] = {}
        self._has_read_ahead = False

    def template_is_the_same(self, evidence: Evidence) -> None:
        actual = self._actual(self._templates)
        expected = self._expected(self._templates)
        self._note_the_reference(evidence)
        try:
            templates.are_the_same(expected, actual, evidence)
        except Finding as finding:
            if self._commands.is_running_the_tested and (probe := templates.probe(self._server, expected)):
                finding.details[PROBE] = probe.to_json()
            raise

    def scores_are_the_same(self, name: str, evidence: Evidence) -> None:
        path = self._paths[name]
        if not self._commands.is_trying:
            self._compare(name, evidence)
            return
        for _ in range(_RACES if path.is_a_race else 1):  # a fault that chance hides would clear the flag at fault
            self._readings.forget(self._commands.tested, path)
            self._compare(name, evidence)

    def _compare(self, name: str, evidence: Evidence) -> None:
        path = self._paths[name]
        actual = self._actual(path)
        expected = self._expected(path)
        errors = by_position(expected, actual, readings.error)
        positions = sum(map(len, errors))
        if positions < (1 if self._commands.is_trying else MIN_POSITIONS):
            raise NotRun(f"only {positions} positions could be compared")
        noise = self._noise(path)
        sought = self._found.get(path) if self._commands.is_trying else None
        measures = plain_run.measures(errors, noise, path.what, sought)
        wrong = plain_run.first_exceeded(measures, positions)
        finding = wrong and self._finding(path, wrong, expected, actual)
        if finding and self._commands.is_running_the_tested:
            pairs = _by_tokens_before(path, expected, actual)
            if request := showing.one_request(self._server, self._text, pairs, noise):
                finding.details[PLAIN_SCORES] = request
        evidence.record(Aspect.SCORES, Against.PLAIN_RUN, positions)
        evidence.measured(measures)
        evidence.paths[name] = None
        self._note_the_reference(evidence)
        if not noise.is_measured:
            evidence.note("No flag was seen to reorder this server's sums, so its noise floor is assumed, and high.")
        if finding:
            raise finding

    # Reading

    def _actual(self, readable: Readable[T]) -> T:
        self._read_ahead(readable)
        return self._readings.of(self._commands.tested, readable, self._commands.resume)

    def _expected(self, readable: Readable[T]) -> T:
        return self._readings.of(self._commands.base, readable, self._commands.start_plain, reference=True)

    def _read_ahead(self, first: Readable[Any]) -> None:
        """Read all that the run's checks will ask for. A run that is narrowed to some checks may need only one path."""
        if self._has_read_ahead or self._commands.is_trying:
            return
        wanted: list[Readable[Any]] = [self._templates, *self._paths.values()]
        for_the_floor = [self._paths[name] for name in _FOR_THE_FLOOR]
        if self._is_narrowed:
            for_the_floor = [self._paths["text"], first] if isinstance(first, Path) else []
            wanted = [first, *for_the_floor]
        tested = self._commands.tested
        for readable in wanted:
            self._readings.take(tested, readable, self._commands.resume, reference=False)
        for readable in wanted:
            if self._readings.has(tested, readable):
                self._readings.take(self._commands.base, readable, self._commands.start_plain, reference=True)
        for path in for_the_floor:
            if path not in self._floor_errors and self._readings.has(tested, path):
                self._floor_errors[path] = self._errors_of_the_reordered_run(path)
        self._has_read_ahead = not self._is_narrowed

    def _errors_of_the_reordered_run(self, path: Path) -> Floats:
        try:
            expected = self._expected(path)
            self._commands.start_reordered()
            return np.concatenate([_NO_ERRORS, *by_position(expected, path.read(self._server), readings.error)])
        except NoTime:
            raise
        except (NotRun, Finding):
            return _NO_ERRORS

    # Judging

    def _noise(self, path: Path) -> plain_run.Noise:
        short = [self._floor_errors.get(self._paths[name], _NO_ERRORS) for name in _SHORT]
        # A path without a floor of its own has prompts of up to a few hundred tokens.
        own = self._floor_errors.get(path, self._floor_errors.get(self._paths["long"], _NO_ERRORS))
        info = self._server.info
        noise = plain_run.noise_of(np.concatenate(short), own, info.precision, is_dense=info.is_dense)
        if noise.is_measured and not noise.floor <= calibration.NOT_ROUNDING:
            raise NotRun(f"the plain run is no reference: another order of sums moves its scores by {noise.floor:.2g}")
        return noise

    def _finding(self, path: Path, measure: Measure, expected: Reading, actual: Reading) -> Finding:
        """Raises ``NotRun`` if it is the plain run that is wrong."""
        finding = Finding("scores", measure)
        finding.tags.add(tags.PLAIN_RUN)
        if self._commands.is_trying:
            return finding
        if ratio := self._perplexity_ratio(path):
            finding.hint = _which_is_wrong(ratio)
            is_far_better = ratio.exceeds(1 / calibration.WORSE_AS_LANGUAGE) is False
            if is_far_better and not self._commands.tested.having(Role.CHANGES_MODEL):
                raise NotRun(f"the plain run is wrong, so it is no reference. {finding.hint.rstrip('.')}")
        self._found[path] = measure
        finding.details |= self._worst_position(path, expected, actual)
        return finding

    def _perplexity_ratio(self, path: Path) -> Estimate | None:
        """The perplexity of natural text under the command, over that in the plain run. On this path, if it has any."""
        natural = path if isinstance(path, Given) else self._paths["text"]
        if not self._readings.has(self._commands.tested, natural):
            return None
        lost = by_position(self._expected(natural), self._actual(natural), readings.lost_logprob)
        if not lost or not np.isfinite(np.concatenate(lost)).all():
            return None
        return mean_of(plain_run.blocks_of(lost)).mapped(math.exp)

    def _worst_position(self, path: Path, expected: Reading, actual: Reading) -> dict[str, Any]:
        """The text before the position with the largest error, and what each side lists there."""
        pairs = _by_tokens_before(path, expected, actual)
        tokens = max(pairs, key=lambda before: readings.error(*pairs[before]))
        of_the_plain_run, of_the_command = pairs[tokens]
        return {
            "prompt": end_of_a_prompt(self._text.decode(tokens)),
            "output": self._listing(of_the_command.scores),
            "expected": self._listing(of_the_plain_run.scores),
        }

    def _listing(self, scores: Scores) -> str:
        return ", ".join(f"{self._text.decode([token])!r} {score:.2f}" for token, score in scores.items())

    def _note_the_reference(self, evidence: Evidence) -> None:
        plain = self._commands.plain
        assert plain
        evidence.details["plain_command"] = str(plain.launch)
        if shared := self._commands.shared_with_the_plain_run:
            evidence.details[SHARED_FLAGS] = [setting.name for setting in shared]
        if plain.caveat:
            evidence.details["plain_caveat"] = plain.caveat
            evidence.note(plain.caveat)


def _by_tokens_before(path: Path, expected: Reading, actual: Reading) -> showing.Pairs:
    pairs: dict[Tokens, tuple[Position, Position]] = {}
    for sample, by_index in zip(path.samples, readings.paired(expected, actual), strict=True):
        pairs |= {(*sample.prompt, *sample.tokens[:index]): pair for index, pair in by_index.items()}
    return pairs


def _which_is_wrong(ratio: Estimate) -> str:
    interval = "" if ratio.low is None else f" ({ratio.low:.3g} to {ratio.high:.3g})"
    figure = f"natural text has {ratio.value:.3g}{interval} times the plain run's perplexity"
    is_worse = ratio.exceeds(1.0)
    if is_worse is None or abs(ratio.value - 1) < _A_TIE:
        return f"Neither side scores clearly better: under your command, {figure}."
    return f"Your command is the {'wrong' if is_worse else 'better'} side: under it, {figure}."
