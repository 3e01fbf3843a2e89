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
    """``generate`` or ``search``, with the whole sequence fed at each step."""
    usual, passes = calls.arguments, Passes(engine.model)

    def proven(found: Any) -> Any:
        if not isinstance(found, Trace):
            return [proven(each) for each in found]
        if "Cache" in found.path:
            raise NotRun("the engine used a cache all the same")
        return replace(found, routes=None)  # they were read as if each pass continued the last

    uncached = mock.patch.object(calls, "arguments", lambda *given: usual(*given) | {"use_cache": False})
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
