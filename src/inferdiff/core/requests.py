"""One call of an engine, as something that can be stored, changed and run again."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import time
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from inferdiff.core.errors import Crash, NoTime
from inferdiff.core.interfaces import Engine
from inferdiff.core.measure import Measure
from inferdiff.core.time_limit import NO_TIME_LEFT
from inferdiff.core.trace import KINDS, Decoding, Setting, Tokens, Trace

PARAMETERS = {
    "generate": ("prompts", "settings"),
    "search": ("prompts", "settings"),
    "stream": ("prompts", "settings"),
    "crowd": ("prompts", "settings"),
    "prefill": ("tokens", "scored", "attention"),
    "converse": ("turns", "settings"),
    "reuse": ("shared", "endings", "settings"),
}
_SHARED, _SHARED_TOKENS, _ALL_SHARED_TOKENS = ("generate", "search"), 32, 256
"""Whose results are kept for other checks, up to which size, and how much of them together."""
_OF_ONE_PASS = {"scored": Setting(0, least=1), "attention": Setting(None)}


def every_setting() -> dict[str, Setting]:
    """Those of all ways of decoding, and of a single pass."""
    return _OF_ONE_PASS | {name: each for kind in KINDS.values() for name, each in kind.declared().items()}


@dataclass(frozen=True)
class Request:
    method: str
    arguments: dict[str, Any]

    @property
    def declared(self) -> dict[str, Setting]:
        """Every setting that the call has."""
        given: Decoding | None = self.arguments.get("settings")
        return given.declared() if given else _OF_ONE_PASS

    @property
    def settings(self) -> dict[str, Any]:
        """Those that are not at their neutral values."""
        given = self.arguments.get("settings")
        return given.chosen() if given else {name: value for name in _OF_ONE_PASS if (value := self.arguments[name])}

    def dropping(self, name: str) -> dict[str, Any]:
        """The neutral values of a setting, and of those in this call that build on it."""
        dependents = (self.dropping(each) for each in self.settings if self.declared[each].builds_on == name)
        return functools.reduce(operator.or_, dependents, {name: _listed(self.declared[name].neutral)})

    def run(self, engine: Engine) -> Any:
        return getattr(engine, self.method)(*(self.arguments[name] for name in PARAMETERS[self.method]))

    def rows(self, result: Any) -> list[list[Trace]]:
        """The traces of each prompt, turn or ending."""
        if self.method == "prefill":
            return [[result]]
        return list(result) if self.method == "search" else [[trace] for trace in result]

    def changed(self, **changes: Any) -> Request:
        """Other values for those of these settings that the call has."""
        given = self.arguments.get("settings")
        known = {name: value for name, value in changes.items() if name in self.declared}
        new = {"settings": replace(given, **_tupled(known))} if given else known
        return Request(self.method, self.arguments | new)

    def simplified(self, changes: Mapping[str, Any]) -> Request:
        """Changes only settings that the call sets, and never raises a count."""
        own, declared = self.settings, self.declared
        shared = ((name, new) for name, new in changes.items() if name in own)
        return self.changed(**{name: min(new, own[name]) if declared[name].least else new for name, new in shared})

    def to_json(self) -> dict[str, Any]:
        arguments = dict(self.arguments)
        if "settings" in arguments:
            arguments["settings"] = {"type": type(arguments["settings"]).__name__, **self.settings}
        return {"method": self.method, "arguments": _listed(arguments)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Request:
        arguments = {name: stored["arguments"][name] for name in PARAMETERS[stored["method"]]}
        if "settings" in arguments:
            settings = dict(arguments["settings"])
            arguments["settings"] = KINDS[settings.pop("type")](**_tupled(settings))
        return cls(stored["method"], arguments)


@dataclass(frozen=True)
class Origin:
    """Where a finding showed. A crash has only its call."""

    call: Request
    row: int | None = None
    trace: Trace | None = None
    measure: Measure | None = None
    expected: Tokens | None = None

    def to_json(self) -> dict[str, Any]:
        sizes: dict[str, Any] = {"error": None, "allowed": None}
        if (measure := self.measure) and measure.kind != "routing":
            error, allowed = measure.multiple * measure.floor, measure.limit * measure.floor
            sizes = {"error": short(error), "allowed": short(allowed), "measure": measure.kind}
        return self.call.to_json() | {"row": self.row} | sizes


class RecordingEngine:
    """Stands in for an engine, and knows which call gave each trace or crash."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._cutoff = math.inf
        self._changes: Mapping[str, Any] = {}
        self._latest: dict[str, tuple[Any, int]] = {}
        self._origins: weakref.WeakKeyDictionary[Trace, Origin] = weakref.WeakKeyDictionary()

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._engine, name)
        return functools.partial(self._run, name) if name in PARAMETERS else found

    def stop_at(self, cutoff: float) -> None:
        """From this ``time.time()`` on, each call raises ``NoTime``. A server also gives up its request in flight."""
        self._cutoff = cutoff
        if stop_at := getattr(type(self._engine), "stop_at", None):  # a worker's proxy claims to have any method
            stop_at(self._engine, cutoff)

    def shared(self, method: str, *arguments: Any) -> Any:
        """For a call that is not itself under test: what the same call has lately given, or else its result."""
        key = repr((method, arguments, self._changes))
        return self._latest[key][0] if key in self._latest else self._run(method, *arguments)

    def origin_of(self, trace: Trace) -> Origin | None:
        return replace(origin, trace=trace) if (origin := self._origins.get(trace)) else None

    @contextlib.contextmanager
    def simplifying(self, changes: Mapping[str, Any]) -> Iterator[None]:
        """Every call takes these settings. So shrinking reaches those that a check does not draw."""
        before, self._changes = self._changes, changes
        try:
            yield
        finally:
            self._changes = before

    def _run(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        if time.time() > self._cutoff:
            raise NoTime(NO_TIME_LEFT)
        call = Request(method, dict(zip(PARAMETERS[method], arguments, strict=False)) | keywords)
        call = call.simplified(self._changes) if self._changes else call
        try:
            result = call.run(self._engine)
        except Crash as crash:
            crash.origin = Origin(call)
            raise
        for row, traces in enumerate(call.rows(result)):
            self._origins.update(dict.fromkeys(traces, Origin(call, None if method == "prefill" else row)))
        size = sum(max(1, len(trace.tokens)) for row in call.rows(result) for trace in row)
        if method in _SHARED and not keywords and size <= _SHARED_TOKENS:
            self._latest[repr((method, arguments, self._changes))] = result, size
            while sum(each for _, each in self._latest.values()) > _ALL_SHARED_TOKENS:
                del self._latest[next(iter(self._latest))]
        return result


def short(value: float) -> float | None:
    """Three digits. JSON has no NaN and no infinity."""
    return float(f"{value:.3g}") if abs(value) < float("inf") else None


def _tupled(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()}


def _listed(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _listed(each) for name, each in value.items()}
    return [_listed(each) for each in value] if isinstance(value, list | tuple) else value
