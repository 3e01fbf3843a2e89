"""Import the large libraries: quickly where they are installed, and with advice where they are not."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from inferdiff.core.errors import UsageError

FOR_MODELS = ("accelerate", "torch", "transformers")
"""The dependencies that only a run which loads a model imports. `scripts/setup server` leaves them out."""


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Pause Python's collector, which would walk the modules again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def explaining_what_is_missing() -> Iterator[None]:
    """Turn a failed import of one of ``FOR_MODELS`` into a ``UsageError`` that says how to get them."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in FOR_MODELS:
            raise
        raise UsageError(
            f"This needs {package}, which is not installed: only a check of a server without a reference model does "
            "not. In inferdiff's folder, run `scripts/setup check` or `pip install .`"
        ) from error
