"""The worker's side: build adapters, call their methods, and die with the run."""

from __future__ import annotations

import ctypes
import faulthandler
import functools
import importlib
import os
import resource
import signal
import sys
import threading
import traceback
from typing import Any

from inferdiff.core.errors import Finding, NotInstalled, NotRun, UsageError, first_line
from inferdiff.worker import wire

_PR_SET_PDEATHSIG = 1


def serve(requests: int, replies: int, lifeline: int) -> None:
    """The arguments are the ends of three pipes. Nothing is ever written to the lifeline."""
    _die_with_the_run(lifeline)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # shrinking a segfault would leave a core file for each try
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    for pipe in (requests, replies, lifeline):
        os.set_inheritable(pipe, False)
    objects: dict[int, Any] = {}
    with os.fdopen(requests, "rb") as incoming, os.fdopen(replies, "wb") as outgoing:
        reply: tuple[bool, Any] = True, None  # says that the worker is up
        while True:
            outgoing.write(wire.encode(reply))
            outgoing.flush()
            try:
                request = wire.decode(functools.partial(wire.exactly, incoming))
            except EOFError:
                return
            reply = _answer(objects, *request)


def _answer(objects: dict[int, Any], key: int, name: str, arguments: Any, keywords: Any) -> tuple[bool, Any]:
    """``name`` is a method of the object ``key``, or the ``module:callable`` that builds it."""
    try:
        if name == wire.APPLY:
            module, _, function = arguments[0].partition(":")
            return True, getattr(_imported(module), function)(objects[key], *arguments[1:])
        module, builds, attribute = name.partition(":")
        if not builds:
            return True, getattr(objects[key], name)(*arguments, **keywords)
        objects[key] = getattr(_imported(module), attribute)(*arguments, **keywords)
        return True, getattr(objects[key], "info", None)
    except (Finding, NotRun, UsageError) as error:
        return False, error
    except Exception as error:
        return False, RuntimeError(f"{first_line(error)} (in the worker)\n{traceback.format_exc(limit=-8)}")


def _imported(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError, RuntimeError) as error:  # the last two: a shared library that does not load
        raise NotInstalled(first_line(error)) from error


def _die_with_the_run(lifeline: int) -> None:
    def wait() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    if sys.platform == "linux":  # this also ends an engine that hangs while it holds the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=wait, daemon=True).start()
