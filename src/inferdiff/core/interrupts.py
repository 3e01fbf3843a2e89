"""Keep a Ctrl-C that arrives while a finalizer runs. Python drops it, and the run would go on."""

from __future__ import annotations

import _thread
import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock


@contextlib.contextmanager
def interrupts_kept() -> Iterator[None]:
    original_hook = sys.unraisablehook

    def interrupt_again(unraisable: Any) -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            threading.Timer(0.05, _thread.interrupt_main).start()  # raised in here, it would be dropped again
        else:
            original_hook(unraisable)

    with mock.patch.object(sys, "unraisablehook", interrupt_again):
        yield
