"""What a command's lossy flags cost: the same command is run with and without them, on the same tokens."""

from __future__ import annotations

import functools
import itertools
import math
import pathlib
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from inferdiff.checks.evidence import Evidence
from inferdiff.checks.judge import Judge
from inferdiff.checks.launch import paths
from inferdiff.checks.launch.paths import Material
from inferdiff.checks.launch.readings import Given, Path, Position, Reading, Readings, by_position, error, lost_logprob
from inferdiff.checks.quantization import budget
from inferdiff.checks.subject import Subject
from inferdiff.core import tags
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NoTime, NotRun
from inferdiff.core.measure import Measure
from inferdiff.core.results import COST
from inferdiff.core.serving import Server
from inferdiff.core.trace import Tokens
from inferdiff.inputs.texts import list_texts, passages
from inferdiff.judge import calibration, plain_run
from inferdiff.judge.intervals import Estimate, mean_of, quantile_of, share_of

WINDOWS = 12
WINDOW = 160
SCORED = 32
_CHARACTERS_OF_A_TOKEN = 5
_OTHER_PATHS = (paths.long, paths.repeating, paths.load, paths.cache)


def of_the_run(judge: Judge) -> CostOfLossyFlags:
    return judge.subject.memo.get("the cost of lossy flags", lambda: CostOfLossyFlags(judge.subject))


class CostOfLossyFlags:
    def __init__(self, subject: Subject) -> None:
        assert subject.commands
        self._commands = subject.commands
        self._lossless = self._commands.tested
        lose_little = all(change.setting.loses_little for change in self._commands.lossy)
        self._ruinous_kl = calibration.RUINOUS_KL_OF_8_BITS if lose_little else calibration.RUINOUS_KL
        self._lose_little = lose_little
        self._budget = dict(subject.options.budget)
        self._server = cast(Server, subject.engine)
        self._readings = Readings(self._server, self._commands)
        material = Material(subject)
        windows = itertools.islice(_windows(material, subject.options.texts), subject.options.windows or WINDOWS)
        self._windows = Given("On natural text", [paths.natural(tokens, SCORED) for tokens in windows])
        self._paths = [self._windows, *(make(material) for make in _OTHER_PATHS)]
        self._broken: Path = self._windows
        """The path of the finding, which a search for its flags reads again."""
        self._found: Measure | None = None

    def is_bearable(self, evidence: Evidence) -> None:
        """The flags do not ruin the model on any path, and their cost on natural text is within the user's budget."""
        if self._commands.is_trying:
            self._readings.forget(self._commands.with_losses, self._broken)
            self._require_no_fault(self._broken)
            return
        for path in self._paths:
            self._readings.take(self._commands.with_losses, path, self._start_with_losses, reference=False)
        for path in self._paths:
            try:
                self._require_no_fault(path)
            except NotRun as reason:
                if path is self._windows or isinstance(reason, NoTime):
                    raise
                evidence.note(f"{path.what}, the flags were not tested: {reason}.")
        self._require_the_budget(evidence)

    def _require_the_budget(self, evidence: Evidence) -> None:
        expected, actual = self._both(self._windows)
        kl = by_position(expected, actual, _kl)
        evidence.record(Aspect.LOSS, Against.LOSSLESS_RUN, sum(map(len, kl)))
        figures: dict[str, Estimate] = {
            "kl": mean_of(kl),
            "kl99": quantile_of(kl, 0.99),
            "flips": share_of(by_position(expected, actual, _is_flipped)),
            "perplexity": mean_of(by_position(expected, actual, lost_logprob)).mapped(math.exp),
        }
        flags = " ".join(change.what for change in self._commands.lossy)
        evidence.details[COST] = {"flags": flags, "windows": len(kl)}
        try:
            budget.are_within(self._budget, figures, evidence, COST)
        except Finding as over_budget:
            over_budget.hint = f"That is the cost of {flags}."
            over_budget.tags.add(tags.LOSSY_FLAGS)
            over_budget.diagnosis["flags"] = [change.setting.name for change in self._commands.lossy]
            raise

    def _start_with_losses(self) -> None:
        self._commands.start(self._commands.with_losses, "your command")

    def _both(self, path: Path) -> tuple[Reading, Reading]:
        actual = self._readings.of(self._commands.with_losses, path, self._start_with_losses)
        start = self._commands.start_without_losses
        return self._readings.of(self._lossless, path, start, reference=True), actual

    def _require_no_fault(self, path: Path) -> None:
        try:
            self._require_a_small_kl(path)
            if path is not self._windows:
                self._require_an_even_loss(path)
            elif self._lose_little:
                lost = by_position(*self._both(path), lost_logprob)
                plain_run.require_a_like_perplexity(lost, is_sought=self._commands.is_trying)
        except Finding as finding:
            self._broken = path
            finding.tags.add(tags.LOSSY_FLAGS)
            raise

    def _require_an_even_loss(self, path: Path) -> None:
        """A loss of precision is much the same on every path. Far more on one of them is a fault."""
        noise = self._loss_on_short_texts.widened(calibration.UNEVEN_LOSS)
        errors = by_position(*self._both(path), error)
        for measure in plain_run.measures(errors, noise, path.what, self._found):
            if measure.exceeded:
                self._found = self._found or measure
                finding = Finding("scores", measure)
                finding.hint = "That is far more than the lossy flags cost on short texts, which sets this floor."
                raise finding

    @functools.cached_property
    def _loss_on_short_texts(self) -> plain_run.Noise:
        errors = np.concatenate(by_position(*self._both(self._windows), error))
        info = self._server.info
        return plain_run.noise_of(errors, errors, info.precision, is_dense=info.is_dense)

    def _require_a_small_kl(self, path: Path) -> None:
        kl = by_position(*self._both(path), _kl)
        if not kl:
            raise NotRun("no position could be compared")
        ruins = f"The lossy flags ruin the model. {path.what}"
        if not np.isfinite(np.concatenate(kl)).all():
            raise Finding("ruin", f"{ruins}, the log-probabilities are not finite.")
        mean = mean_of(plain_run.blocks_of(kl))
        # A ruin that was found must not slip under the limit by chance, when it is looked for again.
        at_least = mean.value if self._commands.is_trying or mean.low is None else mean.low
        if at_least > self._ruinous_kl:
            size = f"the mean KL divergence from the run without them is {mean.value:.2g}"
            raise Finding("ruin", f"{ruins}, {size}. For these flags, ruin starts at {self._ruinous_kl:g}.")


def _windows(material: Material, own_texts: Sequence[pathlib.Path]) -> Iterator[Tokens]:
    """Stretches of the user's texts, or else of source code."""
    if not own_texts:
        yield from material.code(WINDOW, salt=9)
    for file in list_texts(own_texts):
        for _, passage in passages(file, WINDOW * _CHARACTERS_OF_A_TOKEN):
            tokens = tuple(material.text.encode_text(passage))[: min(WINDOW, material.room)]
            if len(tokens) > SCORED:
                yield tokens


def _kl(expected: Position, actual: Position) -> float:
    if not all(map(math.isfinite, (actual.logprob, *actual.scores.values()))):
        return math.inf
    return plain_run.listed_kl(expected.scores, actual.scores)


def _is_flipped(expected: Position, actual: Position) -> float:
    best, chosen = (max(position.scores, key=position.scores.__getitem__) for position in (expected, actual))
    return float(best != chosen)
