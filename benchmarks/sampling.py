"""Run the inferdiff command, and store where its time went.

    python benchmarks/sampling.py FILE.json ARGUMENT...

A timer looks at the stack every few milliseconds. Timing the engine's calls from outside would count inferdiff's hooks
and modes, which run within those calls, as the engine's.
"""

from __future__ import annotations

import json
import linecache
import signal
import sys
import time
import traceback
from pathlib import Path
from types import FrameType

CANDIDATE, REFERENCE, OURS = "candidate", "reference", "inferdiff"
_INTERVAL = 0.005
_MODES = ("__torch_function__", "__torch_dispatch__")


def owner(innermost: FrameType | None) -> str:
    """Whose time it is: an engine's only below one of its own calls, with no code of inferdiff further in."""
    frames = [frame for frame, _ in traceback.walk_stack(innermost)]
    ours = next((at for at, frame in enumerate(frames) if _module(frame).startswith("inferdiff.")), None)
    if ours is None or not any(map(_is_engine_call, frames if _hands_on(frames[ours]) else frames[:ours])):
        return OURS
    is_reference = any(frame.f_code.co_qualname.startswith("TransformersReference.") for frame in frames)
    return REFERENCE if is_reference else CANDIDATE


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_engine_call(frame: FrameType) -> bool:
    module, name = _module(frame), frame.f_code.co_name
    if module.startswith("transformers."):
        loads_weights = name == "from_pretrained" and module == "transformers.modeling_utils"
        return loads_weights or name in ("generate", "forward")
    return module.startswith("outlines.") and name != "<module>"


def _hands_on(frame: FrameType) -> bool:
    """Whether a mode of torch is running the operation that the model asked for."""
    code = frame.f_code
    return code.co_name in _MODES and "func(" in linecache.getline(code.co_filename, frame.f_lineno or 0)


class Sampler:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys((CANDIDATE, REFERENCE, OURS), 0.0)
        self.started: float | None = None
        """When the first check began."""
        self._last = time.time()

    def sample(self, number: int, frame: FrameType | None) -> None:
        """Python runs this only once a call into C has returned, so a sample weighs the time since the last one."""
        if self.started:
            self.seconds[owner(frame)] += time.time() - self._last
        elif any(each.f_code.co_name == "pytest_runtest_protocol" for each, _ in traceback.walk_stack(frame)):
            self.started = self._last
            self.seconds[OURS] += time.time() - self._last
        self._last = time.time()
        signal.setitimer(signal.ITIMER_REAL, _INTERVAL)


def main() -> int:
    from inferdiff import cli

    sampler = Sampler()
    signal.signal(signal.SIGALRM, sampler.sample)
    signal.setitimer(signal.ITIMER_REAL, _INTERVAL)
    try:
        return cli.main(sys.argv[2:])
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        Path(sys.argv[1]).write_text(json.dumps({"started": sampler.started, "seconds": sampler.seconds}))


if __name__ == "__main__":
    sys.exit(main())
