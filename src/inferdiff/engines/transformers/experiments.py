"""Calls of the engine that only a diagnosis makes."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any
from unittest import mock

from inferdiff.core.errors import Crash, NotRun
from inferdiff.core.trace import Trace
from inferdiff.engines.transformers import calls
from inferdiff.engines.transformers.passes import Passes
from inferdiff.engines.transformers.watching import Watcher


def without_cache(engine: Any, method: str, arguments: dict[str, Any]) -> Any:
    """Run ``generate`` or ``search`` with the whole sequence fed at each step."""
    usual_arguments = calls.arguments
    passes = Passes(engine.model)

    def proven(traces: Any) -> Any:
        """Takes a trace, or lists of them to any depth."""
        if not isinstance(traces, Trace):
            return [proven(part) for part in traces]
        if "Cache" in traces.path:
            raise NotRun("the engine used a cache all the same")
        return replace(traces, routes=None)  # they were read as if each pass continued the last

    uncached = mock.patch.object(calls, "arguments", lambda *given: usual_arguments(*given) | {"use_cache": False})
    with uncached, passes.recording():
        result = getattr(engine, method)(**arguments)
    if any(later.length <= earlier.length for earlier, later in itertools.pairwise(passes.seen)):
        raise NotRun("the engine continued from its state all the same")
    return proven(result)


def crashing_module(engine: Any, method: str, arguments: dict[str, Any], kind: str) -> str | None:
    """The innermost module that is running when the call crashes in this way."""
    with Watcher(engine.model, lambda *_: None).watching() as watcher:
        try:
            getattr(engine, method)(**arguments)
        except Crash as crash:
            if crash.kind == kind and watcher.inside:
                return watcher.inside[-1].module or None
    return None
