"""Run the checks of a server only for their requests, and keep its answers."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import pytest

from inferdiff.checks.subject import Subject
from inferdiff.core import tape_files
from inferdiff.core.errors import Finding
from inferdiff.core.options import Options
from inferdiff.core.results import Result
from inferdiff.core.tape import Answer, Key, Tape
from inferdiff.core.traffic import Traffic, announcement
from inferdiff.engines.mixins import Serves
from inferdiff.plugin.run import Plan, Progress
from inferdiff.plugin.session import Session
from inferdiff.runner.tapes import Tapes


class RecordedTapes(Tapes):
    """Gathers the lines of a recording. It is also the session's relay, since no result of it is a verdict."""

    def __init__(self, on_subject: Callable[[Subject], None]) -> None:
        """``on_subject`` is called before the first request of a check."""
        super().__init__()
        self._on_subject = on_subject
        self.by_check: dict[str, Tape] = {}
        self.lines: list[bytes] = []
        self.withheld = 0
        """How many answers are left out, since they spell the API key."""
        self.results: list[Result] = []

    def new(self, subject: Subject, check: str) -> Tape:
        if not self.by_check:
            self._on_subject(subject)
        self.by_check[check] = Tape(on_answer=functools.partial(self._add, subject, check))
        return self.by_check[check]

    def _add(self, subject: Subject, check: str, key: Key, answer: Answer) -> None:
        assert isinstance(subject.plugin, Serves)
        if subject.plugin.spells_the_key(answer.result, subject.text):
            self.withheld += 1
        else:
            self.lines.append(tape_files.answer_line(check, key, answer))

    def plan(self, checks: list[dict[str, Any]]) -> None:
        """The session keeps its own plan."""

    def add(self, result: Result) -> None:
        self.results.append(result)


class RecordingSession(Session):
    def __init__(self, options: Options, tapes: RecordedTapes, on_progress: Progress | None = None) -> None:
        super().__init__(options, on_progress, relay=tapes)
        self._tapes = tapes

    def _begin(self, plan: Plan) -> None:
        super()._begin(plan)
        if most := plan.run.get("traffic"):
            print(announcement(Traffic(**most)), file=sys.stderr, flush=True)

    def _accepts(self, item: pytest.Item, model_type: str | None, finding: Finding) -> bool:
        """Whoever judges the recording may accept a finding, and its check then goes on to further requests."""
        return True
