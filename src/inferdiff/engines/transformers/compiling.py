"""Let torch compile, and prove that it was the compiled code that ran."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from inferdiff.core.errors import NotRun

_compiled_for: weakref.WeakSet[Any] = weakref.WeakSet()


@contextlib.contextmanager
def without_fallback(model: Any) -> Iterator[None]:
    """Make torch compile or fail.

    It would silently run uncompiled code past its limit on recompiling, and on any error once Outlines has run.
    """
    if model not in _compiled_for:
        torch.compiler.reset()  # what torch gave up compiling for another model, it would not try for this one
        _compiled_for.add(model)
    with torch._dynamo.config.patch(recompile_limit=256, suppress_errors=False):
        yield


def profiled(call: Callable[[], Any]) -> tuple[Any, set[str]]:
    """A call's result, and the names of what ran. It must be compiled already, or it would flood the profiler."""
    with torch.autograd.profiler_legacy.profile() as profile:
        result = call()
    return result, {event.name for event in profile.function_events or ()}


def has_compiled_region(names: set[str]) -> bool:
    return any("Compiled" in name for name in names)


@contextlib.contextmanager
def decoding(model: Any, proof: set[str]) -> Iterator[None]:
    """Watch a call of ``generate``, and raise ``NotRun`` unless its decoding steps ran compiled."""
    compile_step = model.get_compiled_call
    steps: list[bool] = []  # for each, whether it was seen to run compiled

    def watched(config: Any) -> Callable[..., Any]:
        step = compile_step(config)

        def run(*arguments: Any, **keywords: Any) -> Any:
            if len(steps) != 3:  # by the fourth step, the code is compiled and a CUDA graph is recorded
                steps.append(False)
                return step(*arguments, **keywords)
            result, names = profiled(lambda: step(*arguments, **keywords))
            steps.append(has_compiled_region(names))
            return result

        return run

    graph = torch.cuda.CUDAGraph
    with (
        without_fallback(model),
        mock.patch.object(model, "get_compiled_call", watched),
        mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay,
    ):
        yield
    if not steps or (len(steps) > 3 and not any(steps)):
        raise NotRun("generate ran its decoding steps uncompiled")
    if not any(steps):
        raise NotRun("the output is too short to show that its decoding steps were compiled")
    proof.add("compiled steps, replayed as CUDA graphs" if replay.called else "compiled steps")
