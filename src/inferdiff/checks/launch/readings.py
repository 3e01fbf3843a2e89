"""Read a server's scores along fixed tokens, so that commands which never run at the same time can be compared."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

import numpy as np

from inferdiff.core.errors import Finding, NoOutput, NoTime, NotRun
from inferdiff.core.exercise import Exercise
from inferdiff.core.launch import Launch
from inferdiff.core.listed_scores import Scores, scores_of
from inferdiff.core.serving import Reply, Server
from inferdiff.core.trace import Floats, Tokens
from inferdiff.engines.commands import Commands
from inferdiff.judge import plain_run, variation

T = TypeVar("T")
Ask = Callable[[Server, Sequence[Tokens], int], Sequence[Reply | None]]
"""Has a server decode these prompts greedily for so many steps, in one particular way."""

_ROUNDS = 4
"""How often a server is asked. Each further round leads it back to a sample's tokens, where it chose another."""
_ENOUGH = 0.6
"""The share of the positions after which no further round is needed."""


@dataclass(frozen=True)
class Sample:
    """A prompt, and the tokens after it at which scores are compared."""

    prompt: Tokens
    tokens: Tokens


@dataclass(frozen=True)
class Position:
    scores: Scores
    """The log-probabilities of the likeliest tokens."""
    logprob: float
    """That of the sample's own token, or an upper bound of it."""
    chosen: int | None = None
    """The token that greedy decoding took, if the server decoded here."""


Reading = list[dict[int, Position]]
"""For each sample, the positions that could be read, by their index."""


class Readable(ABC, Generic[T]):
    """Something that is read from each command's server in the same way."""

    @abstractmethod
    def read(self, server: Server) -> T: ...

    def read_as_the_reference(self, server: Server) -> T:
        return self.read(server)


class Path(Readable[Reading]):
    what: str
    """The start of a sentence that says where these scores come from."""
    samples: Sequence[Sample]
    is_a_race = False
    """Whether its requests overlap, so that a fault may depend on their timing."""

    def read_as_the_reference(self, server: Server) -> Reading:
        """The samples' tokens are given to the server, one sample after the other, each from an empty cache."""
        return [scores_of_given_tokens(server, sample) for sample in self.samples]


class Given(Path):
    """Natural text, which every command's server is given to score."""

    def __init__(self, what: str, samples: Sequence[Sample]) -> None:
        self.what = what
        self.samples = samples

    def read(self, server: Server) -> Reading:
        return self.read_as_the_reference(server)


class Asked(Path):
    """Greedy output. The first server that is read chooses the tokens, and all later ones are led along them."""

    def __init__(
        self,
        what: str,
        prompts: Sequence[Tokens],
        steps: int,
        ask: Ask,
        otherwise: Ask | None = None,
        *,
        is_a_race: bool = False,
    ) -> None:
        """``otherwise`` is for a later server that lacks this path, since the flag for it has been taken away."""
        self.what = what
        self.samples = []
        self._prompts = prompts
        self._steps = steps
        self._ask = ask
        self._otherwise = otherwise
        self.is_a_race = is_a_race

    def read(self, server: Server) -> Reading:
        if self.samples:
            return self._follow(server)
        replies = self._ask(server, self._prompts, self._steps)
        outputs = [reply.tokens[: self._steps] if reply else () for reply in replies]
        self.samples = [Sample(prompt, output) for prompt, output in zip(self._prompts, outputs, strict=True)]
        return [until_it_parts(reply, output, 0) for reply, output in zip(replies, outputs, strict=True)]

    def _follow(self, server: Server) -> Reading:
        reading: Reading = [{} for _ in self.samples]
        wanted = _ENOUGH * sum(len(sample.tokens) for sample in self.samples)
        for _ in range(_ROUNDS):
            starts = list(map(_where_to_go_on, self.samples, reading))
            led = list(zip(self.samples, starts, strict=True))
            prompts = [(*sample.prompt, *sample.tokens[:start]) for sample, start in led]
            steps = max(1, *(len(sample.tokens) - start for sample, start in led))
            replies = self._ask_in_any_way(server, prompts, steps)
            for positions, (sample, start), reply in zip(reading, led, replies, strict=True):
                # The first position of a reply comes from its prefill, so one that was decoded before stays.
                for index, position in until_it_parts(reply, sample.tokens[start:], start).items():
                    positions.setdefault(index, position)
            if sum(map(len, reading)) >= wanted:
                break
        return reading

    def _ask_in_any_way(self, server: Server, prompts: Sequence[Tokens], steps: int) -> Sequence[Reply | None]:
        try:
            return self._ask(server, prompts, steps)
        except NotRun as reason:
            if self._otherwise is None or isinstance(reason, NoTime):
                raise
        return self._otherwise(server, prompts, steps)


def _where_to_go_on(sample: Sample, read: dict[int, Position]) -> int:
    """The position after the last that was read. A finished sample is asked for its last again, as company."""
    return max(0, min(max(read, default=-1) + 1, len(sample.tokens) - 1))


def until_it_parts(reply: Reply | None, tokens: Tokens, start: int) -> dict[int, Position]:
    """A reply's positions, up to and including the first at which it does not choose these tokens."""
    positions: dict[int, Position] = {}
    if reply is None:
        return positions
    for index, (token, chosen, scores) in enumerate(zip(tokens, reply.tokens, scores_of(reply), strict=False)):
        if scores:
            positions[start + index] = Position(scores, scores.get(token, min(scores.values())), chosen)
        if chosen != token:
            break
    return positions


def scores_of_given_tokens(server: Server, sample: Sample) -> dict[int, Position]:
    if not sample.tokens:
        return {}
    try:
        reply = server.prefill([*sample.prompt, *sample.tokens], len(sample.tokens) + 1, None)
    except NoOutput:
        return {}
    assert reply.logprobs is not None
    rows = zip(scores_of(reply)[:-1], reply.logprobs.tolist(), strict=False)
    return {index: Position(scores, logprob) for index, (scores, logprob) in enumerate(rows) if scores}


def paired(expected: Reading, actual: Reading) -> list[dict[int, tuple[Position, Position]]]:
    """For each sample, the positions that both readings have."""
    pairs = []
    for expected_row, actual_row in zip(expected, actual, strict=True):
        shared = sorted(expected_row.keys() & actual_row.keys())
        pairs.append({index: (expected_row[index], actual_row[index]) for index in shared})
    return pairs


def by_position(expected: Reading, actual: Reading, of: Callable[[Position, Position], float]) -> list[Floats]:
    """A figure at each position that both readings have, for each sample that has any."""
    rows = filter(None, paired(expected, actual))
    return [np.array([of(*pair) for pair in row.values()], dtype=np.float64) for row in rows]


def error(expected: Position, actual: Position) -> float:
    """How far the scores are from the reference's, or the chosen token from the reference's best."""
    [gap] = variation.gaps([(expected.scores, actual.scores)])
    if actual.chosen is None:
        return float(gap)
    # Each of the two tokens may be off, so rounding makes a regret of twice its usual size.
    return max(float(gap), plain_run.regret(expected.scores, actual.chosen) / 2)


def lost_logprob(expected: Position, actual: Position) -> float:
    """How much less likely the sample's own token is than for the reference."""
    return expected.logprob - actual.logprob


class Readings:
    """What each command's server gave. A start is slow, so nothing is read twice."""

    def __init__(self, server: Server, commands: Commands) -> None:
        self._server = server
        self._commands = commands
        self._exercises: dict[tuple[Launch, Readable[Any], bool], Exercise] = {}
        """What each reading has exercised. That counts for the check that judges it, whichever check took it."""
        self._outcomes: dict[tuple[Launch, Readable[Any], bool], Any] = {}

    def has(self, launch: Launch, readable: Readable[Any]) -> bool:
        """Whether the command has been read, and gave something."""
        outcome = self._outcomes.get((launch, readable, False), NotRun())
        return not isinstance(outcome, NotRun | Finding)

    def forget(self, launch: Launch, readable: Readable[Any]) -> None:
        """A search for flags must read anew. The reading with the finding cannot show that its fault comes back."""
        self._outcomes.pop((launch, readable, False), None)

    def take(self, launch: Launch, readable: Readable[Any], start: Callable[[], object], *, reference: bool) -> None:
        """Read a command unless that is done. ``start`` starts it. A failure is kept for whoever asks for it."""
        key = (launch, readable, reference)
        if key in self._outcomes:
            return
        read = readable.read_as_the_reference if reference else readable.read
        try:
            start()
            with self._commands.exercising_apart() as exercise:
                self._outcomes[key] = read(self._server)
            self._exercises[key] = exercise
        except NoTime:
            raise
        except (NotRun, Finding) as failure:
            self._outcomes[key] = failure.with_traceback(None)

    def of(self, launch: Launch, readable: Readable[T], start: Callable[[], object], *, reference: bool = False) -> T:
        """A command's reading. It raises what reading it raised, but a failure of the reference is no finding."""
        self.take(launch, readable, start, reference=reference)
        outcome = self._outcomes[launch, readable, reference]
        if reference and isinstance(outcome, Finding):
            raise NotRun(f"the reference failed: {outcome.reason}")
        if isinstance(outcome, NotRun | Finding):
            raise outcome
        if not reference and not self._commands.is_trying:
            self._commands.exercise.add(self._exercises[launch, readable, reference])
        return cast(T, outcome)
