"""Drawn load: requests that overlap, share prefixes, stream, sample, use an adapter and hang up, in any mixture."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, cast

from hypothesis import strategies as st

from inferdiff.checks import lora, serving
from inferdiff.checks.case_space import Attempt, Case, CaseSpace, shortened
from inferdiff.checks.judge import Judge
from inferdiff.checks.promises import promise_of
from inferdiff.core.budget import Budget, OutOfTime
from inferdiff.core.calls import Schedule, ScheduledRequest
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.serving import Reply, ScheduleReplies, Server, ServerInfo
from inferdiff.inputs.draws import drawn

Shape = dict[str, int]
"""One request of a case, as small numbers that can be drawn and lowered. Its tokens follow from them."""

MOST_REQUESTS = 8
_SIZES = {"prefix": (0, 1), "shared": (0, 200), "own": (1, 40), "new": (1, 32), "delay_ms": (0, 60), "hang_up": (0, 6)}
"""A request takes ``shared`` tokens of one of two prefixes. It hangs up after so many pieces, unless that is 0."""
_FEATURES = {"adapter": (0, 1), "streamed": (0, 1), "sampled": (0, 1), "waits": (0, 1), "cut": (0, 60)}
"""Each is off at 0, and where a request does not name it. ``cut`` tokens are removed from the middle of the prefix."""
_RANGES = _SIZES | _FEATURES
_RARE = ("hang_up", "sampled", "waits", "cut")
"""Drawn less often, since each takes away from the requests that overlap, share a prefix and are judged."""
LARGEST = sum(_SIZES[name][1] for name in ("shared", "own", "new"))
"""The most tokens that a request has, in its prompt and its reply together."""


def _shape(shared: int, own: int, new: int, **more: int) -> Shape:
    return dict.fromkeys(_RANGES, 0) | {"shared": shared, "own": own, "new": new} | more


_AT_ONCE = [
    _shape(150, 3, 32),
    _shape(150, 9, 32, hang_up=2),
    _shape(137, 20, 24, delay_ms=5),
    _shape(40, 1, 32, prefix=1),
    _shape(200, 5, 8, delay_ms=30),
    _shape(140, 17, 1, prefix=1, delay_ms=40),
    _shape(0, 30, 32, prefix=1, hang_up=1),
    _shape(150, 3, 16, delay_ms=60),
]
_IN_TURN = [
    _shape(200, 3, 8, prefix=1, adapter=1),
    _shape(100, 2, 4, waits=1),
    _shape(200, 9, 8, prefix=1, waits=1),
    _shape(200, 5, 8, prefix=1, waits=1, adapter=1, streamed=1),
    _shape(200, 7, 16, prefix=1, waits=1, sampled=1),
    _shape(200, 4, 16, prefix=1, streamed=1, cut=20),
    _shape(200, 6, 16, prefix=1, adapter=1),
    _shape(200, 7, 8, prefix=1, waits=1),
]
"""Each of these requests finds in the cache what one with other features has left there."""


class Schedules(CaseSpace):
    """A case has the shapes of a schedule's requests. Those are shrunk, and not the tokens: prefixes stay shared."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._inputs = judge.subject.inputs
        self._info = cast(Server, judge.subject.engine).info
        self._overlapped = False
        # Without the adapter's files, the requests for one of the server's are sent but not judged.
        self._adapter = _adapter_with_files(judge, self._info) or next(iter(self._info.loras), None)

    def fixed(self) -> list[Case]:
        return [{"requests": _AT_ONCE}, {"requests": _IN_TURN}]

    def drawn(self) -> list[Case]:
        fields = {name: st.integers(*bounds) for name, bounds in _RANGES.items()}
        shape = st.fixed_dictionaries(fields | {name: st.just(0) | fields[name] for name in _RARE})
        strategy = st.lists(shape, min_size=3, max_size=MOST_REQUESTS)
        schedules = drawn(strategy, self._inputs.effort.draws + 1, f"{self._inputs.seed}/schedules")
        return [{"requests": shapes} for shapes in schedules[1:]]  # the first is always the simplest

    def takes(self, case: Case) -> bool:
        shapes = case.get("requests")
        return isinstance(shapes, list) and 0 < len(shapes) <= MOST_REQUESTS and all(map(_is_a_shape, shapes))

    def run(self, case: Case) -> None:
        call = Schedule(tuple(self._request(dict.fromkeys(_FEATURES, 0) | shape) for shape in case["requests"]))
        result: ScheduleReplies = self._judge.subject.recorder.run(call)
        self._overlapped |= result.overlapped
        _replies_score_as_the_reference(self._judge, call, result)

    def conclude(self) -> None:
        if not self._overlapped and self._judge.subject.options.replay is None:
            self._judge.evidence.incomplete = "the requests were not seen to overlap"

    def shrink(self, finding: Finding, attempt: Attempt, budget: Budget) -> Finding | None:
        """Drops requests, and then switches off each feature and lowers each size of those that stay."""
        finding = shortened(finding, attempt, "requests")
        with contextlib.suppress(OutOfTime):
            for name, (least, _) in reversed(_RANGES.items()):
                for index in range(len(_shapes_of(finding))):
                    shapes = _shapes_of(finding)
                    if shapes[index].get(name, 0) > least:
                        shapes[index] = shapes[index] | {name: least}
                        finding = attempt({"requests": shapes}) or finding
        return finding

    def _request(self, shape: Shape) -> ScheduledRequest:
        inputs = self._inputs
        room = inputs.longest // 4
        hang_up = shape["hang_up"] or None
        if hang_up and not self._info.traits.survives_hanging_up:
            self._judge.evidence.note(f"No request hangs up, since that can block {self._info.kind}.")
            hang_up = None
        shared = inputs.prompt(min(shape["shared"], 2 * room), 900 * shape["prefix"])
        middle = len(shared) // 4
        del shared[middle : middle + shape["cut"]]
        own = inputs.tokens(min(shape["own"], room), 2000 + 97 * shape["own"])
        return ScheduledRequest(
            (*shared, *own),
            min(shape["new"], room),
            delay=shape["delay_ms"] / 1000,
            hang_up=hang_up,
            lora=self._adapter if shape["adapter"] else None,
            streamed=bool(shape["streamed"]),
            sampled=bool(shape["sampled"]),
            waits=bool(shape["waits"]),
        )


def _shapes_of(finding: Finding) -> list[Shape]:
    return list((finding.input or {})["requests"])


def _is_a_shape(shape: Any) -> bool:
    if not isinstance(shape, dict) or not _SIZES.keys() <= shape.keys() <= _RANGES.keys():
        return False
    return all(shape.get(name, 0) in range(low, high + 1) for name, (low, high) in _RANGES.items())


def _adapter_with_files(judge: Judge, info: ServerInfo) -> str | None:
    """The server's name for the adapter that ``--lora`` names."""
    adapter = judge.subject.lora
    return info.lora_name(adapter.folder) if adapter else None


@promise_of(Schedule)
def _replies_score_as_the_reference(judge: Judge, call: Schedule, result: ScheduleReplies) -> None:
    server = cast(Server, judge.subject.engine)
    adapter = _adapter_with_files(judge, server.info)
    answered = [(request, reply) for request, reply in zip(call.requests, result.replies, strict=True) if reply]
    of_the_base = [reply for request, reply in answered if not request.lora]
    adapted = [reply for request, reply in answered if adapter and request.lora == adapter]
    if not (of_the_base or adapted):
        raise NotRun("every request hangs up, samples, or asks for an adapter that --lora does not name")
    hint = _hint(call.requests, server.info)
    condition = f"with {_suspects(call.requests)}"
    serving.as_alone(judge, of_the_base, functools.partial(_alone, server, of_the_base, None), condition, hint)
    if not adapted:
        return
    comparison = lora.merged_comparison(judge)
    try:
        with comparison.suspecting(functools.partial(_alone, server, adapted, adapter), hint):
            comparison.equal_up_to_rounding(adapted)
    except Finding as finding:
        if finding.cause == "deeper":
            lora.name_the_strength(judge, finding, adapted[0])
        raise


def _alone(server: Server, replies: Sequence[Reply], adapter: str | None) -> list[Reply]:
    return [server.send_alone(ScheduledRequest(reply.prompt, len(reply.tokens), lora=adapter)) for reply in replies]


def _hint(requests: Sequence[ScheduledRequest], info: ServerInfo) -> str:
    hint = f"Each request agrees alone, so the fault needs {_suspects(requests)}."
    if info.loras:  # the cache outlives a schedule, so the requests of earlier ones count too
        hint += " The server has an adapter, and its cache may mix up the tokens of requests with and without it."
        hint = f"{hint} {info.traits.adapter_cache_advice}".rstrip()
    return hint


def _suspects(requests: Sequence[ScheduledRequest]) -> str:
    """The features of a schedule. Once it is shrunk, these are what its fault needs."""
    used = {
        "a shared prefix or load": len(requests) > 1,
        "an adapter": any(request.lora for request in requests),
        "a cancelled request": any(request.hang_up for request in requests),
        "a stream": any(request.streamed for request in requests),
        "a request that samples": any(request.sampled for request in requests),
    }
    names = [name for name, is_used in used.items() if is_used] or ["the cache"]
    return names[0] if len(names) == 1 else f"some of these together: {'; '.join(names)}"
