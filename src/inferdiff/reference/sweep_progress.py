"""Tell the user what a sweep will read, how long that may take, and how far it has come."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Sequence

import torch

from inferdiff.core.words import duration_in_words, plural, size_in_words
from inferdiff.reference.lockstep import Stop
from inferdiff.reference.pass_sizes import PassSizes
from inferdiff.reference.passes import Pass
from inferdiff.reference.weight_store import WeightStore

_SECONDS_BETWEEN_LINES = 15.0
_WORTH_A_LINE = 5.0
"""A sweep after the first is announced only if it should take so many seconds."""
_TRIAL = (128, 1024)
"""The rows and the width of a product that is timed."""


class SweepProgress:
    def __init__(self, store: WeightStore, sizes: PassSizes, wide: torch.dtype) -> None:
        self._store = store
        self._sizes = sizes
        self._wide = wide
        self.count = 0
        """How many sweeps have begun."""
        self._slowness = 1.0
        """The time that the last sweep took, as a multiple of what the trials made of it."""
        self._estimate = 0.0
        self._start = self._shown = 0.0
        self._read_before = 0.0

    def begins(self, passes: Sequence[Pass]) -> None:
        self.count += 1
        multiplications = sum(map(self._sizes.multiplications, passes))
        self._estimate = self._bytes * self._seconds_per_byte + multiplications * self._seconds_per_multiplication
        seconds = self._slowness * self._estimate
        if self.count == 1 or seconds >= _WORTH_A_LINE:
            tokens = sum(len(one.outputs) * one.tokens for one in passes)
            _show(
                f"Sweep {self.count} of the reference takes {plural(tokens, 'token')} through the layers, within "
                f"{size_in_words(self._store.room.cap)}. It reads up to {size_in_words(self._bytes)}, "
                f"which takes about {duration_in_words(seconds)}."
            )
        self._start = self._shown = time.monotonic()
        self._read_before = self._store.bytes_read

    def reaches(self, stop: Stop) -> None:
        now = time.monotonic()
        layout = self._store.layout
        done = stop[0] + (stop[-1] / layout.expert_count if len(stop) > 1 else 0)
        if done and now - self._shown >= _SECONDS_BETWEEN_LINES:
            self._shown = now
            seconds_left = (now - self._start) * (len(layout.layers) / done - 1)
            read = size_in_words(self._store.bytes_read - self._read_before)
            _show(
                f"  Layer {stop[0] + 1} of {len(layout.layers)}: {read} read, "
                f"about {duration_in_words(seconds_left)} left."
            )

    def ends(self) -> None:
        self._slowness = (time.monotonic() - self._start) / max(self._estimate, 1e-9)

    @functools.cached_property
    def _bytes(self) -> int:
        layout = self._store.layout
        streamed = [name for names in (*layout.layers.values(), *layout.experts.values()) for name in names]
        return sum(map(self._store.source.stored_bytes, streamed))

    @functools.cached_property
    def _seconds_per_byte(self) -> float:
        """From reading and dequantizing the largest matrix of the last layer, or one of its experts."""
        layout = self._store.layout
        last = [*layout.layers][-1]
        name = max(layout.experts[last] or layout.layers[last], key=lambda name: layout.shapes[name].numel())
        rows = 1 if layout.experts[last] else len(layout.shapes[name])
        start = time.monotonic()
        self._store.source.read(name, slice(0, rows), self._store.device).sum().item()
        stored = self._store.source.stored_bytes(name) * rows / len(layout.shapes[name])
        return (time.monotonic() - start) / max(1.0, stored)

    @functools.cached_property
    def _seconds_per_multiplication(self) -> float:
        rows, width = _TRIAL
        matrix = torch.ones(width, width, dtype=self._wide, device=self._store.device)
        seconds = []
        for _ in range(2):  # the first may load a library
            start = time.monotonic()
            (matrix[:rows] @ matrix).sum().item()
            seconds.append(time.monotonic() - start)
        return min(seconds) / (rows * width * width)


def _show(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
