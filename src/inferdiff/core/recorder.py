"""Every call of a check goes through the recorder, which remembers the call behind each output and each crash.

That link gives a finding its stored call, and with it replay, shrinking and a script.
"""

from __future__ import annotations

import contextlib
import functools
import math
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from inferdiff.core.calls import Call, Generate, Search
from inferdiff.core.calls.base import KINDS
from inferdiff.core.errors import Finding, NoTime
from inferdiff.core.measure import Measure
from inferdiff.core.time_limit import NO_TIME_LEFT
from inferdiff.core.trace import Tokens, Trace

QUERIES = frozenset(
    ("info", "beam_divisor", "chat_spec", "adviser", "requests_sent", "hide_key", "recorded_scores", "end_sessions")
)
"""All that a check can reach of an engine apart from its calls. None of these sends a prompt to the model."""

_MOST_TOKENS_OF_A_KEPT_RESULT = 32
_MOST_KEPT_TOKENS = 256


@dataclass(frozen=True)
class Origin:
    """Where a finding showed: the call, and the output of it that is wrong. A crash has only its call."""

    call: Call
    row: int | None = None
    """Which of the call's prompts the output answers, if the call takes several."""
    trace: Trace | None = None
    measure: Measure | None = None
    expected: Tokens | None = None

    def to_json(self) -> dict[str, Any]:
        stored = self.call.to_json() | {"row": self.row, "error": None, "allowed": None}
        measure = self.measure
        if measure and measure.kind != "routing":
            stored["error"] = short(measure.multiple * measure.floor)
            stored["allowed"] = short(measure.limit * measure.floor)
            stored["measure"] = measure.kind
        return stored


class Recorder:
    """Stands in for an engine. ``recorder.generate(prompts, settings)`` builds a ``Generate`` and runs it."""

    def __init__(
        self,
        engine: Any,
        answered: Callable[[Call, Any], None] = lambda call, result: None,
        taped: Callable[[Call, Callable[[], Any]], Any] = lambda call, send: send(),
    ) -> None:
        """``answered`` is told of each call that the engine has answered, with its result.

        ``taped`` gives a call's result: one that it has kept, or else that of its second argument.
        """
        self._engine = engine
        self._answered = answered
        self._cutoff = math.inf
        self._taped = taped
        self._simplifications: Mapping[str, Any] = {}
        self._kept: list[tuple[Call, Any]] = []
        """The latest small calls with their results, the oldest first."""
        self._origins: dict[int, Origin] = {}
        """By the ``id`` of each output that is still alive."""

    def __getattr__(self, name: str) -> Any:
        if name in QUERIES:
            return getattr(self._engine, name)
        if name not in KINDS:
            raise AttributeError(f"No call has the method {name!r}. Define a subclass of Call for it.")
        return functools.partial(self._build_and_run, KINDS[name])

    def run(self, call: Call) -> Any:
        """Send a call to the engine, and note it as the origin of each output, or of the crash."""
        call = self._simplified(call)
        try:
            result = self._taped(call, functools.partial(self._send, call))
        except Finding as finding:  # a crash, or a reply that contradicts itself
            finding.origin = Origin(call)
            raise
        for row, outputs in enumerate(call.rows(result)):
            origin = Origin(call, row if call.batch_field else None)
            for output in outputs:
                self._note(output, origin)
        self._keep(call, result)
        self._answered(call, result)
        return result

    def recent_or_run(self, call: Call) -> Any:
        """For a call that is not itself under test: the result that it has lately given, or else a new one."""
        simplified = self._simplified(call)
        for kept, result in reversed(self._kept):
            if kept == simplified:
                return result
        return self.run(call)

    def forget_results(self) -> None:
        """From here on, ``recent_or_run`` gives no result of the engine as it was."""
        self._kept.clear()

    def origin_of(self, output: object) -> Origin | None:
        """The call and the row that gave this very object, if a call did."""
        origin = self._origins.get(id(output))
        return replace(origin, trace=output) if origin and isinstance(output, Trace) else origin

    def stop_at(self, cutoff: float) -> None:
        """From this ``time.time()`` on, each call raises ``NoTime``. A server also gives up its request in flight."""
        self._cutoff = cutoff
        if stop_at := getattr(type(self._engine), "stop_at", None):  # a worker's proxy claims to have any method
            stop_at(self._engine, cutoff)

    @contextlib.contextmanager
    def simplifying(self, changes: Mapping[str, Any]) -> Iterator[None]:
        """Every call takes these simpler settings. That lets shrinking reach those that a check does not draw."""
        before = self._simplifications
        self._simplifications = changes
        try:
            yield
        finally:
            self._simplifications = before

    def _send(self, call: Call) -> Any:
        if time.time() > self._cutoff:
            raise NoTime(NO_TIME_LEFT)
        return call.run(self._engine)

    def _build_and_run(self, kind: type[Call], *arguments: Any, **keywords: Any) -> Any:
        return self.run(kind.of(*arguments, **keywords))

    def _simplified(self, call: Call) -> Call:
        return call.simplified(self._simplifications) if self._simplifications else call

    def _note(self, output: object, origin: Origin) -> None:
        self._origins[id(output)] = origin
        weakref.finalize(output, self._origins.pop, id(output), None)

    def _keep(self, call: Call, result: Any) -> None:
        """Many checks start from the same short output. Logits are large, so only a few are kept."""
        if isinstance(call, Generate | Search) and _tokens_in(call, result) <= _MOST_TOKENS_OF_A_KEPT_RESULT:
            self._kept = [entry for entry in self._kept if entry[0] != call] + [(call, result)]
            while sum(_tokens_in(*entry) for entry in self._kept) > _MOST_KEPT_TOKENS:
                del self._kept[0]


def short(value: float) -> float | None:
    """The value to three digits, or ``None`` if it is not finite. JSON has no NaN and no infinity."""
    return float(f"{value:.3g}") if math.isfinite(value) else None


def _tokens_in(call: Call, result: Any) -> int:
    return sum(max(1, len(trace.tokens)) for row in call.rows(result) for trace in row)
