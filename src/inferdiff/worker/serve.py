"""The worker's side: build adapters, and call their methods when the run asks."""

from __future__ import annotations

import faulthandler
import importlib
import resource
import signal
import traceback
from typing import Any

from inferdiff.core.errors import Finding, NotInstalled, NotRun, UsageError, first_line
from inferdiff.core.processes.channel import Channel

APPLY = "apply_function"
"""In place of a method: the first argument is a ``module:function`` that takes the object and the rest."""


def serve(descriptor: int) -> None:
    """Answer each request with whether it succeeded, and with its return value or its exception."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # shrinking a segfault would leave a core file for each try
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    objects: dict[int, Any] = {}
    with Channel.inherited(descriptor) as channel:
        channel.send((True, None))  # says that the worker is up
        while True:
            try:
                request = channel.receive()
            except EOFError:
                return
            channel.send(_reply_to(objects, *request))


def _reply_to(objects: dict[int, Any], key: int, name: str, arguments: Any, keywords: Any) -> tuple[bool, Any]:
    """``name`` is a method of the object ``key``, or the ``module:callable`` that builds it."""
    try:
        if name == APPLY:
            return True, _import_callable(arguments[0])(objects[key], *arguments[1:])
        if ":" not in name:
            return True, getattr(objects[key], name)(*arguments, **keywords)
        objects[key] = _import_callable(name)(*arguments, **keywords)
        return True, getattr(objects[key], "info", None)
    except (Finding, NotRun, UsageError) as error:
        return False, error
    except Exception as error:
        return False, RuntimeError(f"{first_line(error)} (in the worker)\n{traceback.format_exc(limit=-8)}")


def _import_callable(name: str) -> Any:
    module_name, _, attribute = name.partition(":")
    try:
        module = importlib.import_module(module_name)
    except (ImportError, OSError, RuntimeError) as error:  # the last two: a shared library that does not load
        raise NotInstalled(first_line(error)) from error
    return getattr(module, attribute)
