"""Silence transformers while it reads and runs models."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hide transformers' warnings and progress bars, if this run has imported it.

    The process may be another project's, so they come back.
    """
    transformers = sys.modules.get("transformers")
    if transformers is None:
        yield
        return
    logs = transformers.logging
    verbosity = logs.get_verbosity()
    had_bars = logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(verbosity)
        if had_bars:
            logs.enable_progress_bar()
