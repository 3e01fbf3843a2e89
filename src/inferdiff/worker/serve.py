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
        objects[key] = _build(name, arguments, keywords)
        return True, getattr(objects[key], "info", None)
    except (Finding, NotRun, UsageError) as error:
        return False, error
    except Exception as error:
        return False, RuntimeError(f"{first_line(error)} (in the worker)\n{traceback.format_exc(limit=-8)}")


def _build(factory: str, arguments: Any, keywords: Any) -> Any:
    try:
        return _import_callable(factory)(*arguments, **keywords)
    except (Finding, NotRun, UsageError):
        raise
    except Exception as error:
        if _is_of_the_environment(error):
            raise NotInstalled(first_line(error)) from error
        raise


def _is_of_the_environment(error: Exception) -> bool:
    """Whether another package is missing, or has failed while it was being imported."""
    if isinstance(error, ImportError) and error.name:
        return not _is_ours(error.name)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    importing = [frame.f_globals.get("__name__", "") for frame in frames if frame.f_code.co_name == "<module>"]
    return not all(map(_is_ours, importing))


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "inferdiff"


def _import_callable(name: str) -> Any:
    module_name, _, attribute = name.partition(":")
    try:
        module = importlib.import_module(module_name)
    except (ImportError, OSError, RuntimeError) as error:  # the last two: a shared library that does not load
        raise NotInstalled(first_line(error)) from error
    return getattr(module, attribute)
