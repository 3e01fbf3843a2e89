"""Run the inferdiff command, and store how many of its seconds went to a server.

    python benchmarks/in_the_server.py FILE.json ARGUMENT...

Those are the seconds in which it starts or stops one, or waits for a reply. This needs no torch.
"""

from __future__ import annotations

import contextlib
import functools
import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from inferdiff import cli
from inferdiff.engines.server.process import Process
from inferdiff.engines.server.transport import Transport

Spans = list[tuple[float, float]]
Methods = Mapping[type, Sequence[str]]
IN_THE_SERVER: Methods = {Transport: ("send",), Process: ("start", "stop")}


@contextlib.contextmanager
def timing(methods: Methods) -> Iterator[Spans]:
    """Collects when each call of these methods starts and ends."""
    spans: Spans = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def run(*arguments: Any, **keywords: Any) -> Any:
            start = time.monotonic()
            try:
                return function(*arguments, **keywords)
            finally:
                spans.append((start, time.monotonic()))

        return run

    with contextlib.ExitStack() as stack:
        for owner, names in methods.items():
            for name in names:
                stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        yield spans


def covered(spans: Spans) -> float:
    """The seconds that these spans cover. Requests overlap, and each second counts once."""
    total = reached = 0.0
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def main() -> int:
    file, *arguments = sys.argv[1:]
    with timing(IN_THE_SERVER) as spans:
        code = cli.main(arguments)
    Path(file).write_text(json.dumps({"server": covered(spans), "own_cpu": time.process_time()}))
    return code


if __name__ == "__main__":
    raise SystemExit(main())
