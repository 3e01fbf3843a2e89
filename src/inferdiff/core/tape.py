"""What a server has answered to one check, so that the check can run again without asking it again."""

from __future__ import annotations

import copy
import json
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from inferdiff.core.calls import Call
from inferdiff.core.errors import Finding, NoTime, NotRun


@dataclass(frozen=True)
class Answer:
    """The result of a call, or the error that came in its place."""

    result: Any = None
    error: Finding | NotRun | None = None


class Tape:
    """The answers to each call, in the order in which they came. The same call twice is two requests."""

    def __init__(self) -> None:
        self.answers: dict[tuple[str, str], list[Answer]] = defaultdict(list)
        """By the command that the server ran, if inferdiff has started it, and by the call as JSON."""
        self._played: Counter[tuple[str, str]] = Counter()

    def rewind(self) -> None:
        self._played.clear()

    def answer(self, command: str, call: Call, send: Callable[[], Any]) -> Any:
        """The next result that this call has had under this command. If there is none, ``send`` gets one."""
        key = command, json.dumps(call.to_json(), sort_keys=True)
        if self._played[key] == len(self.answers[key]):
            self.answers[key].append(_answer_from(send))
        answer = self.answers[key][self._played[key]]
        self._played[key] += 1
        if answer.error:
            raise copy.deepcopy(answer.error)  # its check adds to it
        return answer.result


def _answer_from(send: Callable[[], Any]) -> Answer:
    try:
        return Answer(send())
    except NoTime:
        raise
    except (Finding, NotRun) as error:
        return Answer(error=copy.deepcopy(error))
