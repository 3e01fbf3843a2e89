"""Drawn load: requests that overlap, share prefixes, stream, sample, use an adapter and hang up, in any mixture."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from hypothesis import strategies as st

from inferdiff.checks import lora
from inferdiff.checks.case_space import Attempt, Case, CaseSpace, shortened
from inferdiff.checks.chat.turn import server_of
from inferdiff.checks.comparison import Comparison
from inferdiff.checks.subject import Judge
from inferdiff.core.budget import Budget, OutOfTime
from inferdiff.core.errors import Finding, NotRun
from inferdiff.engines.server.completions import Reply
from inferdiff.engines.server.engine import Planned
from inferdiff.inputs.draws import drawn

MOST_REQUESTS = 8
_SIZES = {"prefix": (0, 1), "shared": (0, 200), "own": (1, 40), "new": (1, 32), "delay_ms": (0, 60), "hang_up": (0, 6)}
"""A request takes ``shared`` tokens of one of two prefixes. It hangs up after so many pieces, unless that is 0."""
_FEATURES = {"adapter": (0, 1), "streamed": (0, 1), "sampled": (0, 1), "waits": (0, 1), "cut": (0, 60)}
"""Each is off at 0, and where a request does not name it. ``cut`` tokens are removed from the middle of the prefix."""
_RANGES = _SIZES | _FEATURES
_RARE = ("hang_up", "sampled", "waits", "cut")
"""Drawn less often, since each takes away from the requests that overlap, share a prefix and are judged."""
LARGEST = sum(_SIZES[name][1] for name in ("shared", "own", "new"))


def _request(shared: int, own: int, new: int, **more: int) -> dict[str, int]:
    return dict.fromkeys(_RANGES, 0) | {"shared": shared, "own": own, "new": new} | more


_AT_ONCE = [
    _request(150, 3, 32),
    _request(150, 9, 32, hang_up=2),
    _request(137, 20, 24, delay_ms=5),
    _request(40, 1, 32, prefix=1),
    _request(200, 5, 8, delay_ms=30),
    _request(140, 17, 1, prefix=1, delay_ms=40),
    _request(0, 30, 32, prefix=1, hang_up=1),
    _request(150, 3, 16, delay_ms=60),
]
_IN_TURN = [
    _request(200, 3, 8, prefix=1, adapter=1),
    _request(100, 2, 4, waits=1),
    _request(200, 9, 8, prefix=1, waits=1),
    _request(200, 5, 8, prefix=1, waits=1, adapter=1, streamed=1),
    _request(200, 7, 16, prefix=1, waits=1, sampled=1),
    _request(200, 4, 16, prefix=1, streamed=1, cut=20),
    _request(200, 6, 16, prefix=1, adapter=1),
    _request(200, 7, 8, prefix=1, waits=1),
]
"""Each finds in the cache what a request with other features has left there."""


class Schedules(CaseSpace):
    def __init__(self, judge: Judge) -> None:
        self._judge, self._inputs, self._server = judge, judge.subject.inputs, server_of(judge)
        self._overlapped = False
        _ = judge.subject.reference
        # Without the adapter's files, the requests for one of the server's are sent but not judged.
        self._adapter, self._knows_adapter = next(iter(self._server.served.loras), None), False
        if adapter := judge.subject.lora:
            with contextlib.suppress(NotRun):
                self._adapter, self._knows_adapter = self._server.lora_name(adapter.folder), True

    def fixed(self) -> list[Case]:
        return [{"requests": _AT_ONCE}, {"requests": _IN_TURN}]

    def drawn(self) -> list[Case]:
        fields = {name: st.integers(*bounds) for name, bounds in _RANGES.items()}
        request = st.fixed_dictionaries(fields | {name: st.just(0) | fields[name] for name in _RARE})
        schedules = st.lists(request, min_size=3, max_size=MOST_REQUESTS)
        found = drawn(schedules, self._inputs.effort.draws + 1, f"{self._inputs.seed}/schedules")
        return [{"requests": each} for each in found[1:]]  # the first is always the simplest

    def takes(self, case: Case) -> bool:
        def is_one(request: Any) -> bool:
            if not isinstance(request, dict) or not _SIZES.keys() <= request.keys() <= _RANGES.keys():
                return False
            return all(request.get(name, 0) in range(low, high + 1) for name, (low, high) in _RANGES.items())

        requests = case.get("requests")
        return isinstance(requests, list) and 0 < len(requests) <= MOST_REQUESTS and all(map(is_one, requests))

    def run(self, case: Case) -> None:
        planned = [self._planned(dict.fromkeys(_FEATURES, 0) | request) for request in case["requests"]]
        replies, together = self._server.schedule(planned)
        self._overlapped |= together
        answered = [(request, reply) for request, reply in zip(planned, replies, strict=True) if reply]
        of_the_base = [(request, reply) for request, reply in answered if not request.lora]
        adapted = [(request, reply) for request, reply in answered if request.lora and self._knows_adapter]
        if not (of_the_base or adapted):
            raise NotRun("every request hangs up, samples, or asks for an adapter that --lora does not name")
        hint = f"Each request agrees alone, so the fault needs {_suspects(planned)}."
        if self._adapter:  # the cache outlives a schedule, so the requests of earlier ones count too
            hint += " The server has an adapter, and its cache may mix up the tokens of requests with and without it."
            hint = f"{hint} {self._server.traits.adapter_cache_advice}".rstrip()
        self._as_alone(self._judge, of_the_base, hint)
        if not adapted:
            return
        try:
            self._as_alone(lora.merged_comparison(self._judge), adapted, hint)
        except Finding as finding:
            if finding.cause == "deeper":
                lora.name_the_strength(self._judge, finding, adapted[0][1])
            raise

    def _as_alone(self, comparison: Comparison, answered: Sequence[tuple[Planned, Reply]], hint: str) -> None:
        def alone() -> list[Reply]:
            plain = (Planned(reply.prompt, len(reply.tokens), lora=request.lora) for request, reply in answered)
            return [self._server.cold(request) for request in plain]

        with comparison.suspecting(alone, hint):
            comparison.equal_up_to_rounding(reply for _, reply in answered)

    def conclude(self) -> None:
        if not self._overlapped and self._judge.subject.options.replay is None:
            self._judge.evidence.incomplete = "the requests were not seen to overlap"

    def shrink(self, finding: Finding, attempt: Attempt, budget: Budget) -> Finding | None:
        finding = shortened(finding, attempt, "requests")
        with contextlib.suppress(OutOfTime):
            for name, (least, _) in reversed(_RANGES.items()):
                for at in range(len((finding.input or {})["requests"])):
                    if (requests := [*(finding.input or {})["requests"]])[at].get(name, 0) > least:
                        requests[at] = requests[at] | {name: least}
                        finding = attempt({"requests": requests}) or finding
        return finding

    def _planned(self, request: dict[str, int]) -> Planned:
        inputs, room = self._inputs, self._inputs.longest // 4
        if (hang_up := request["hang_up"]) and not self._server.traits.survives_hanging_up:
            self._judge.evidence.note(f"No request hangs up, since that can block {self._server.served.kind}.")
            hang_up = 0
        shared = inputs.prompt(min(request["shared"], 2 * room), 900 * request["prefix"])
        middle = len(shared) // 4
        del shared[middle : middle + request["cut"]]
        return Planned(
            [*shared, *inputs.tokens(min(request["own"], room), 2000 + 97 * request["own"])],
            min(request["new"], room),
            delay=request["delay_ms"] / 1000,
            hang_up=hang_up or None,
            lora=self._adapter if request["adapter"] else None,
            streamed=bool(request["streamed"]),
            sampled=bool(request["sampled"]),
            waits=bool(request["waits"]),
        )


def _suspects(planned: Sequence[Planned]) -> str:
    """The features of a schedule. Once it is shrunk, these are what its fault needs."""
    used = {
        "a shared prefix or load": len(planned) > 1,
        "an adapter": any(request.lora for request in planned),
        "a cancelled request": any(request.hang_up for request in planned),
        "a stream": any(request.streamed for request in planned),
        "a request that samples": any(request.sampled for request in planned),
    }
    names = [name for name, is_used in used.items() if is_used] or ["the cache"]
    return names[0] if len(names) == 1 else f"some of these together: {'; '.join(names)}"
