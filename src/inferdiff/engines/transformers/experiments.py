"""Calls of the engine that only a diagnosis makes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any
from unittest import mock

from inferdiff.engines.transformers.watching import Watcher
from inferdiff.errors import Crash
from inferdiff.trace import Trace


def without_cache(engine: Any, method: str, arguments: dict[str, Any]) -> Any:
    """``generate`` or ``search``, with the whole sequence fed at each step."""
    generate = engine.model.generate

    def forgetful(*given: Any, **more: Any) -> Any:
        return generate(*given, **more | {"use_cache": False})

    def unrouted(found: Any) -> Any:  # routes are read as if each pass continued the last
        return replace(found, routes=None) if isinstance(found, Trace) else [unrouted(each) for each in found]

    with mock.patch.object(engine.model, "generate", forgetful):
        return unrouted(getattr(engine, method)(**arguments))


def crashing_module(engine: Any, method: str, arguments: dict[str, Any], kind: str) -> str | None:
    """The innermost module that is running when the call crashes in this way."""
    with Watcher(engine.model, lambda *_: None).watching() as watcher:
        try:
            getattr(engine, method)(**arguments)
        except Crash as crash:
            if crash.kind == kind and watcher.inside:
                return watcher.inside[-1].module or None
    return None
