"""How a script tells the reported crash from any other failure. Scripts include the source of these functions."""

from __future__ import annotations

import faulthandler
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable


def raises(call: Callable[[], object], name: str, words: str) -> bool:
    try:
        call()
    except Exception as error:
        if type(error).__name__ != name or words not in str(error):
            raise  # another error than the one reported
        traceback.print_exc()
        return True
    print("The call returns.")
    return False


def hangs(call: Callable[[], object], seconds: float) -> bool:
    faulthandler.dump_traceback_later(seconds, exit=True)  # which exits 1
    call()
    faulthandler.cancel_dump_traceback_later()
    print("The call returns.")
    return False


def dies(call: Callable[[], object], by: str | None) -> bool:
    """Whether this signal, or else an exit of the engine's own, ends a child process that makes the call."""
    if "IN_A_CHILD" in os.environ:
        call()
        return False
    code = subprocess.run([sys.executable, *sys.argv], env=os.environ | {"IN_A_CHILD": "1"}).returncode
    print(f"The process ended with code {code}.")
    as_reported = code == -signal.Signals[by] if by else code > 0 and code != 2
    assert as_reported or not code, "that is not how it was reported to end"
    return as_reported
