"""Tell from the times of some replies whether the server worked on two of them at once."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from inferdiff.engines.server.replies import Completion


def overlapped(completions: Sequence[Completion]) -> bool:
    """Whether the server worked on two requests at once. That both were waiting does not show it."""
    timings = [completion.timing for completion in completions]
    if timings and all(timing.busy is not None for timing in timings):
        elapsed = max(timing.received for timing in timings) - min(timing.sent for timing in timings)
        return sum(timing.busy or 0.0 for timing in timings) > elapsed
    # Even one after the other, the first token of a reply may come before the last of the reply before it.
    middles = [timing.arrivals[1:-1] for timing in timings if len(timing.arrivals) > 3]
    return any(one[0] < other[-1] and other[0] < one[-1] for one, other in itertools.combinations(middles, 2))
