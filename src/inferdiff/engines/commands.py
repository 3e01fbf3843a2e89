"""The commands with which one server is started in turn: the user's, its plain form, and those between the two."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from inferdiff.core.calls import Call
from inferdiff.core.errors import DidNotStart, NotRun
from inferdiff.core.exercise import Exercise
from inferdiff.core.launch import Change, Launch, Role, SamplerFlags, Setting, Use
from inferdiff.core.options import ACCEPTED_FLAG

_KEPT_IN_TURN = (Role.PLACEMENT, Role.UNKNOWN, Role.LOSSY, Role.OPTIMISATION)
"""If the plain run does not start, it gets these settings of the user's back, one role after the other."""
_LEAVE_THE_SCORES = (Role.SAMPLER, Role.INERT, Role.NEEDED)
"""A command that differs from the user's only in such settings is no reference for it."""


class Restartable(Protocol):
    """A server that runs one command at a time, and that checks reach in the same way after each start."""

    starts: int
    running: Launch | None

    def run(self, launch: Launch, purpose: str) -> None:
        """Have this command running. Raises ``DidNotStart``. ``purpose`` is shown to the user."""

    def as_run(self, launch: Launch) -> Launch:
        """The command with the settings that inferdiff adds, such as its port."""

    def changes(self, launch: Launch) -> list[Change]:
        """All the changes that make a command plain."""

    def shorter_context(self, launch: Launch) -> list[Change]:
        """The change under which it has no more context than the checks need, if it has more."""

    def reordered(self) -> Sequence[Setting]:
        """The settings that only reorder or refine the sums of a plain run."""

    def sampler_flags(self, launch: Launch) -> SamplerFlags:
        """What a command says that a request gets which names no setting."""


@dataclass(frozen=True)
class Plain:
    """The plainest form of the user's command that starts."""

    launch: Launch
    kept: Sequence[Change] = ()
    """The changes that it had to do without."""
    why: str | None = None

    @property
    def caveat(self) -> str | None:
        if not self.kept:
            return None
        kept = ", ".join(change.feature or change.what for change in self.kept)
        return f"The plain run keeps {kept}, so a fault of that is on both sides. Without it, {self.why}."


class Commands:
    """Keeps track of the command under test, which is the user's without what has been set aside or mended."""

    def __init__(self, server: Restartable, typed: Launch) -> None:
        self._server = server
        self.typed = typed
        self.base = typed.keeping(set(typed.settings) - set(typed.having(Role.ACCESS)))
        """The user's command without its address and its key, which no start has."""
        self.left_out: list[Change] = []
        """Has taken the sampler flags that inferdiff has no model of out of ``base``."""
        self.set_aside: list[Change] = []
        """Takes out the lossy flags, whose loss would look like a fault. Their cost is measured apart."""
        self.mends: list[Change] = []
        """Takes out what findings have named, so that later checks do not report the same cause again."""
        self.plain: Plain | None = None
        """Known once it has been started."""
        self.searched_in_vain: set[str] = set()
        """The kinds of finding for which no flag was found. Another search would only cost starts."""
        self.exercise = Exercise()
        """What the requests of the current check have exercised."""
        self._failures: dict[frozenset[Setting], str] = {}
        self._trial: Launch | None = None
        self._why_no_plain: str | None = None

    @property
    def starts(self) -> int:
        return self._server.starts

    @property
    def running(self) -> Launch | None:
        return self._server.running

    @property
    def with_losses(self) -> Launch:
        """The command whose lossy flags are judged."""
        return self._trial or self.base.changed(self.mends)

    @property
    def tested(self) -> Launch:
        """The command that all other checks judge."""
        return self._trial or self.base.changed([*self.mends, *self.set_aside])

    @property
    def lossy(self) -> list[Change]:
        """The lossy flags among what is set aside."""
        return [change for change in self.set_aside if change.role == Role.LOSSY]

    @property
    def is_trying(self) -> bool:
        """Whether a diagnosis has put another command in place of the one under test."""
        return self._trial is not None

    @property
    def is_running_the_tested(self) -> bool:
        """Whether a request would reach the command under test, without another start."""
        return self._is_running(self.tested)

    def _is_running(self, launch: Launch) -> bool:
        running = self._server.running
        return running is not None and set(running.settings) == set(launch.settings)

    @property
    def edits(self) -> dict[str, list[str]]:
        """How the command under test differs from the user's. Each edit continues "It ran the command"."""
        kinds = {"samplers": self.left_out, "lossy": self.set_aside, "mends": self.mends}
        return {kind: [change.how for change in changes] for kind, changes in kinds.items()}

    @property
    def shared_with_the_plain_run(self) -> list[Setting]:
        """The user's settings that choose a kernel or a device, and that the plain run has too."""
        assert self.plain
        typed = self.tested.having(Role.OPTIMISATION, Role.PLACEMENT, Role.UNKNOWN)
        return [setting for setting in typed if setting.use == Use.ANY and setting in self.plain.launch.settings]

    @property
    def sampler_flags(self) -> SamplerFlags:
        return self._server.sampler_flags(self.tested)

    def note_answer(self, call: Call, result: Any) -> None:
        """Count a call that a command under test has answered. Those of a reference or a diagnosis test no flag."""
        for launch in (self.tested, self.with_losses):
            if self._is_running(launch) and not self._trial:
                self.exercise.note(launch, call, result)

    @contextlib.contextmanager
    def exercising_apart(self) -> Iterator[Exercise]:
        """Requests within the block count towards the exercise that it gives, and not towards the current check."""
        of_the_check = self.exercise
        self.exercise = Exercise()
        try:
            yield self.exercise
        finally:
            self.exercise = of_the_check

    def as_run(self, launch: Launch) -> Launch:
        return self._server.as_run(launch)

    def leave_out(self, changes: Sequence[Change]) -> None:
        """Make these changes to every later command."""
        self.left_out += changes
        self.base = self.base.changed(changes)

    def set_losses_aside(self) -> None:
        self.set_aside = [change for change in self._server.changes(self.base) if change.role == Role.LOSSY]

    def start(self, launch: Launch, purpose: str) -> None:
        """Have this command running. Raises ``DidNotStart``, and at once for a command that has failed before."""
        settings = frozenset(launch.settings)
        if settings in self._failures:
            raise DidNotStart(self._failures[settings])
        try:
            self._server.run(launch, purpose)
        except DidNotStart as failure:
            self._failures[settings] = str(failure)
            raise

    def resume(self) -> None:
        """Have the command under test running."""
        if self._trial:
            self.start(self._trial, "looking for the flag")
        elif self.set_aside:
            self.start_without_losses()
        else:
            self.start(self.tested, "your command, changed" if self.mends or self.left_out else "your command")

    def start_without_losses(self) -> None:
        """Start the command without its lossy flags. If they were what made it fit, it gets a shorter context."""
        try:
            self.start(self.base.changed([*self.mends, *self.set_aside]), "your command without its lossy flags")
        except DidNotStart as failure:
            shorter = [change for change in self._server.shorter_context(self.base) if change not in self.set_aside]
            if not shorter:
                accept = f"--accept {ACCEPTED_FLAG}{self.lossy[0].setting.name.lstrip('-')}"
                advice = f"To keep one in every run, add {accept}"
                raise DidNotStart(f"without its lossy flags, {failure}. {advice}") from None
            self.set_aside += shorter
            self.start_without_losses()

    @contextlib.contextmanager
    def trying(self, launch: Launch) -> Iterator[None]:
        """Within the block, checks judge this command, which is running."""
        self._trial = launch
        try:
            self.resume()
            yield
        finally:
            self._trial = None

    def changes_of(self, launch: Launch) -> list[Change]:
        """The changes that lead from a command to the plain run, as far as that is known to start."""
        kept = {change.setting.topic for change in self.plain.kept} if self.plain else set()
        return [change for change in self._server.changes(launch) if change.setting.topic not in kept]

    def start_plain(self) -> Plain:
        """Start the plainest command that does start. Raises ``NotRun`` if none but the user's does."""
        if self._why_no_plain:
            raise NotRun(self._why_no_plain)
        if self.plain:
            self.start(self.plain.launch, "the plain run")
            return self.plain
        lossless = self.base.changed(self.lossy)  # with its lossy flags back, their loss would look like a fault
        try:
            self.plain = nearest_plain(lossless, self._server.changes(lossless), self.start)
        except DidNotStart as failure:
            self._why_no_plain = f"no plainer command than yours starts: {failure}"
            raise NotRun(self._why_no_plain) from failure
        return self.plain

    def start_reordered(self) -> None:
        """Start the plain run with its sums in another order. Raises ``NotRun`` if the program has no such flags."""
        assert self.plain
        if not self._server.reordered():
            raise NotRun("the server has no flag that only reorders its sums")
        self.start(self.plain.launch.with_settings(self._server.reordered()), "the noise floor")


def nearest_plain(typed: Launch, changes: Sequence[Change], start: Callable[[Launch, str], None]) -> Plain:
    """Start the command with as many of the changes as it can take. Raises ``DidNotStart`` if none of them matters.

    An older release may not know a flag, and then names it in its error. Any other failure is taken for a lack of room.
    """
    made = list(changes)
    kept: list[Change] = []
    why = None
    while True:
        launch = typed.changed(made)
        try:
            start(launch, "the plain run")
        except DidNotStart as failure:
            given_up = _named_in(str(failure), made) or _that_take_room(made) or _of_the_next_role(made)
            made = [change for change in made if change not in given_up]
            if not given_up or all(change.role in _LEAVE_THE_SCORES for change in made):
                raise
            kept += given_up
            why = str(failure).rstrip(".")
        else:
            return Plain(launch, kept, why)


def _named_in(error: str, changes: Sequence[Change]) -> list[Change]:
    """The changes whose new flag an error names. A flag that once took no value is refused by its value alone."""
    required = [f"--{name.replace('_', '-')}" for name in re.findall(r"requires (\w+)", error)]
    words = [*required, *re.findall(r"[\w-]+", error)]
    added = [(change, change.added.words) for change in changes if change.added]
    by_flag = [change for change, its_words in added if its_words[0] in words]
    return by_flag or [change for change, its_words in added if its_words[-1] == words[-1]]


def _that_take_room(changes: Sequence[Change]) -> list[Change]:
    return [change for change in changes if change.takes_room]


def _of_the_next_role(changes: Sequence[Change]) -> list[Change]:
    for role in _KEPT_IN_TURN:
        if of_the_role := [change for change in changes if change.role == role]:
            return of_the_role
    return []
