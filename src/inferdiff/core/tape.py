"""What a server has answered to one check, so that the check can run again without asking it again."""

from __future__ import annotations

import copy
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from inferdiff.core.calls import Call
from inferdiff.core.errors import Finding, NoTime, NotRun

NOT_RECORDED = "it needs a request that the recording does not have"

Key = tuple[str, str]
"""The command that the server ran, if inferdiff has started it, and the call as JSON."""
Case = dict[str, Any]


@dataclass(frozen=True)
class Answer:
    """The result of a call, or the error that came in its place."""

    result: Any = None
    error: Finding | NotRun | None = None


Answers = Mapping[Key, Sequence[Answer]]


class Tape:
    """The answers to each call, in the order in which they came. The same call twice is two requests."""

    is_sealed = False
    """Whether there is no server to ask for more."""

    def __init__(
        self,
        kept: Answers | None = None,
        origin: str = "",
        on_answer: Callable[[Key, Answer], None] = lambda key, answer: None,
    ) -> None:
        """``kept`` are answers from a file, and ``origin`` says from when. ``on_answer`` is told of each new one."""
        self._kept = kept or {}
        self._origin = origin
        self._on_answer = on_answer
        self._answers = defaultdict(list, {key: list(answers) for key, answers in self._kept.items()})
        self._played: Counter[Key] = Counter()
        self.origin: str | None = None
        """From when its answers are, once it has given one from a file."""
        self.misses = 0
        """How many calls of the check's current run it had no answer to, and could get none."""
        self.cases: list[Case] | None = None
        """The check's drawn cases. Another release of Hypothesis would draw others from the same seed."""

    def rewind(self) -> None:
        self._played.clear()
        self.misses = 0

    def drawn(self, draw: Callable[[], Iterable[Case]]) -> list[Case]:
        if self.cases is None:
            self.cases = list(draw())
        return self.cases

    def answer(self, command: str, call: Call, send: Callable[[], Any]) -> Any:
        """The next result that this call has had under this command. If there is none, ``send`` gets one."""
        key = key_of(command, call.to_json())
        if self._played[key] < len(self._kept.get(key, ())):
            self.origin = self._origin
        if self._played[key] == len(self._answers[key]):
            self._answers[key].append(self._new_answer(key, send))
        answer = self._answers[key][self._played[key]]
        self._played[key] += 1
        if answer.error:
            raise copy.deepcopy(answer.error)  # its check adds to it
        return answer.result

    def _new_answer(self, key: Key, send: Callable[[], Any]) -> Answer:
        try:
            answer = Answer(send())
        except NoTime:
            raise
        except (Finding, NotRun) as error:
            answer = Answer(error=copy.deepcopy(error))
        self._on_answer(key, answer)
        return answer


class SealedTape(Tape):
    """The tape of a recording."""

    is_sealed = True

    def __init__(self, kept: Answers, origin: str, cases: list[Case] | None) -> None:
        super().__init__(kept, origin)
        self.origin = origin
        self.cases = cases

    def _new_answer(self, key: Key, send: Callable[[], Any]) -> Answer:
        self.misses += 1
        raise NotRun(NOT_RECORDED)


def key_of(command: str, stored_call: Mapping[str, Any]) -> Key:
    return command, json.dumps(stored_call, sort_keys=True)
