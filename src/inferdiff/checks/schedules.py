"""Drawn load: requests that overlap, share prefixes, differ in length and hang up."""

from __future__ import annotations

import contextlib
from typing import Any

from hypothesis import strategies as st

from inferdiff.checks.case_space import Attempt, Case, CaseSpace, shortened
from inferdiff.checks.chat.turn import server_of
from inferdiff.checks.subject import Judge
from inferdiff.core.budget import Budget, OutOfTime
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.trace import Greedy
from inferdiff.engines.server.engine import Planned
from inferdiff.inputs.draws import drawn

MOST_REQUESTS = 8
RANGES = {"prefix": (0, 1), "shared": (0, 200), "own": (1, 40), "new": (1, 32), "delay_ms": (0, 60), "hang_up": (0, 6)}
"""A request takes ``shared`` tokens of one of two prefixes. It hangs up after so many pieces, unless that is 0."""
LARGEST = sum(RANGES[name][1] for name in ("shared", "own", "new"))
_FIXED = [(0, 150, 3, 32, 0, 0), (0, 150, 9, 32, 0, 2), (0, 137, 20, 24, 5, 0), (1, 40, 1, 32, 0, 0)]
_FIXED += [(0, 200, 5, 8, 30, 0), (1, 140, 17, 1, 40, 0), (1, 0, 30, 32, 0, 1), (0, 150, 3, 16, 60, 0)]


class Schedules(CaseSpace):
    def __init__(self, judge: Judge) -> None:
        self._judge, self._inputs, self._server = judge, judge.subject.inputs, server_of(judge)
        self._overlapped = False
        _ = judge.subject.reference

    def fixed(self) -> list[Case]:
        return [{"requests": [dict(zip(RANGES, each, strict=True)) for each in _FIXED]}]

    def drawn(self) -> list[Case]:
        fields = {name: st.integers(*bounds) for name, bounds in RANGES.items()}
        request = st.fixed_dictionaries(fields | {"hang_up": st.just(0) | fields["hang_up"]})
        schedules = st.lists(request, min_size=3, max_size=MOST_REQUESTS)
        found = drawn(schedules, self._inputs.effort.draws + 1, f"{self._inputs.seed}/schedules")
        return [{"requests": each} for each in found[1:]]  # the first is always the simplest

    def takes(self, case: Case) -> bool:
        def is_one(request: Any) -> bool:
            known = isinstance(request, dict) and request.keys() == RANGES.keys()
            return known and all(request[name] in range(low, high + 1) for name, (low, high) in RANGES.items())

        requests = case.get("requests")
        return isinstance(requests, list) and 0 < len(requests) <= MOST_REQUESTS and all(map(is_one, requests))

    def run(self, case: Case) -> None:
        replies, together = self._server.schedule([*map(self._planned, case["requests"])])
        self._overlapped |= together
        if not (answered := [reply for reply in replies if reply]):
            raise NotRun("every request hangs up")
        with self._judge.suspecting(
            lambda: [self._server.generate([each.prompt], Greedy(len(each.tokens)))[0] for each in answered],
            "Each request agrees alone, so the fault needs a shared prefix, a cancelled request or load.",
        ):
            self._judge.equal_up_to_rounding(answered)

    def conclude(self) -> None:
        if not self._overlapped and self._judge.subject.options.replay is None:
            self._judge.evidence.incomplete = "the requests were not seen to overlap"

    def shrink(self, finding: Finding, attempt: Attempt, budget: Budget) -> Finding | None:
        finding = shortened(finding, attempt, "requests")
        with contextlib.suppress(OutOfTime):
            for name, (least, _) in reversed(RANGES.items()):
                for at in range(len((finding.input or {})["requests"])):
                    if (requests := [*(finding.input or {})["requests"]])[at][name] > least:
                        requests[at] = requests[at] | {name: least}
                        finding = attempt({"requests": requests}) or finding
        return finding

    def _planned(self, request: dict[str, int]) -> Planned:
        inputs, room = self._inputs, self._inputs.longest // 4
        if (hang_up := request["hang_up"]) and not self._server.dialect.survives_hanging_up:
            self._judge.evidence.note(f"No request hangs up, since that can block {self._server.served.kind}.")
            hang_up = 0
        shared = inputs.prompt(min(request["shared"], 2 * room), 900 * request["prefix"])
        prompt = [*shared, *inputs.tokens(min(request["own"], room), 2000 + 97 * request["own"])]
        return Planned(prompt, min(request["new"], room), request["delay_ms"] / 1000, hang_up or None)
