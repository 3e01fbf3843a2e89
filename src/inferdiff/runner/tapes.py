"""Where each check of a server gets its tape from, and what its result says of that."""

from __future__ import annotations

from pathlib import Path

from inferdiff.checks.subject import Subject
from inferdiff.core.results import ANSWERED, INTERNAL_ERROR, INTERRUPTED, UNDECIDED, Result
from inferdiff.core.tape import NOT_RECORDED, Tape
from inferdiff.core.target import Target
from inferdiff.engines.mixins import Replays, Serves
from inferdiff.runner import unfinished
from inferdiff.runner.unfinished import UnfinishedRun


class Tapes:
    def __init__(self) -> None:
        self._folder: Path | None = None
        self._unfinished: dict[Target, UnfinishedRun] = {}
        self._served: set[Target] = set()

    def keep_in(self, folder: Path) -> None:
        """Have the answers outlast a run that is stopped. Only the process that holds the output folder may."""
        self._folder = folder

    def new(self, subject: Subject, check: str) -> Tape | None:
        """Only a server's answers go on a tape. Other engines give whole rows of logits, and are simply asked again."""
        plugin = subject.plugin
        if isinstance(plugin, Replays):
            return plugin.tape_of(check)
        if not isinstance(plugin, Serves):
            return None
        self._served.add(subject.target)
        if not (self._folder and subject.deferral.sweepers):
            return Tape()
        if subject.target not in self._unfinished:
            self._unfinished[subject.target] = UnfinishedRun(subject, plugin)
        return self._unfinished[subject.target].tape_of(check)

    def end(self, *, is_finished: bool) -> None:
        """A run is finished once every check has its result. It leaves what a stopped run has kept of other servers."""
        if not is_finished:
            for run in self._unfinished.values():
                run.say_how_to_go_on()
        elif self._folder:
            for target in self._served:
                unfinished.remove(self._folder, target)


def add_to_result(result: Result, tape: Tape | None) -> None:
    """Say from when the answers are. A check that lacked one has no verdict, unless it has a red finding."""
    if tape is None or tape.origin is None:
        return
    result.details[ANSWERED] = tape.origin
    result.notes.append(f"The server's answers are {tape.origin}.")
    if tape.is_sealed and result.is_red:
        result.notes.append("The finding is not shrunk, since a recording answers no new request.")
    elif tape.misses and result.kind not in (INTERRUPTED, INTERNAL_ERROR):
        result.verdict = "not-run"
        result.kind = UNDECIDED
        result.accepted = False
        result.reason = f"{NOT_RECORDED}: check the running server, or record it with this release of inferdiff"
