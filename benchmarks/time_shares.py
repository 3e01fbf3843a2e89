"""Run the inferdiff command, and store when its first check began and whose the time was from then on.

    python benchmarks/time_shares.py FILE.json [--profile] ARGUMENT...

With --profile, pyinstrument looks at the stack every few milliseconds. Timing the engine's calls from outside would
count inferdiff's hooks and modes, which run within those calls, as the engine's.
"""

from __future__ import annotations

import functools
import json
import linecache
import re
import sys
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from pyinstrument import Profiler
from pyinstrument.frame import Frame
from pyinstrument.frame_info import ATTRIBUTE_MARKER_LINE_NUMBER

from inferdiff import cli
from inferdiff.plugin.run import Run

CANDIDATE = "candidate"
REFERENCE = "reference"
OURS = "inferdiff"
_INTERVAL = 0.005
_MODES = ("__torch_function__", "__torch_dispatch__")
_FOLDERS = {
    name: Path(spec.origin).parent
    for name in ("inferdiff", "transformers", "outlines")
    if (spec := find_spec(name)) and spec.origin
}


class _Place(NamedTuple):
    """What one frame of a stack is."""

    is_ours: bool
    is_engine_call: bool
    is_reference: bool
    hands_on: bool
    """Whether a mode of torch is running the operation that the model asked for."""


def owner(stack: Sequence[str]) -> str:
    """Whose time a stack of pyinstrument is: an engine's only below one of its calls, with none of ours further in."""
    places = [_place(entry) for entry in reversed(stack)]
    depth_of_ours = next((depth for depth, place in enumerate(places) if place.is_ours), None)
    if depth_of_ours is None:
        return OURS
    deciding = places if places[depth_of_ours].hands_on else places[:depth_of_ours]
    if not any(place.is_engine_call for place in deciding):
        return OURS
    return REFERENCE if any(place.is_reference for place in places) else CANDIDATE


@functools.cache
def _place(entry: str) -> _Place:
    frame = Frame(entry)
    file = Path(frame.file_path or "")
    name = frame.function
    package = next((package for package, folder in _FOLDERS.items() if file.is_relative_to(folder)), None)
    if package == "transformers":
        is_call = name in ("generate", "forward") or (name, file.name) == ("from_pretrained", "modeling_utils.py")
    else:
        is_call = package == "outlines" and name != "<module>"
    line = int(frame.get_attribute_value(ATTRIBUTE_MARKER_LINE_NUMBER) or 0)
    calls = name in _MODES and re.search(r"\bfunc[(,]", linecache.getline(str(file), line))
    hands_on = bool(calls) or (name, file.name) == ("linear", "half_products.py")
    return _Place(package == "inferdiff", is_call, frame.class_name == "TransformersReference", hands_on)


def main(file: str, *arguments: str) -> int:
    profiles = arguments[0] == "--profile"
    profiler = Profiler(_INTERVAL, async_mode="disabled")
    started = None
    announce = Run.pytest_runtest_logstart

    def start_once(self: Run, nodeid: str) -> None:
        nonlocal started
        if started is None:
            started = time.time()
            if profiles:
                profiler.start()
        announce(self, nodeid)

    with mock.patch.object(Run, "pytest_runtest_logstart", start_once):
        code = cli.main(arguments[1:] if profiles else arguments)
    ended = time.time()
    seconds = dict.fromkeys((CANDIDATE, REFERENCE, OURS), 0.0)
    for stack, duration in profiler.stop().frame_records if profiler.is_running else ():
        seconds[owner(stack)] += duration
    Path(file).write_text(json.dumps({"started": started, "seconds": seconds, "counting": time.time() - ended}))
    return code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
