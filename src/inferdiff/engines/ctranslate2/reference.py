"""The reference for a folder without an original: float32, one sequence, no cache and no flash attention.

CTranslate2 has no float64, so in float32 the floor is the distance to a twin whose norm weights are off by one unit in
the last place. That changes nothing that matters, and draws every rounding error after it anew.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from inferdiff.core.errors import Crash, NotRun
from inferdiff.core.trace import Beam, Decoding, Floats, Ints, Rescored, Tokens, Trace
from inferdiff.engines.ctranslate2.rows import LIKELIEST, last_rows, paired_rows
from inferdiff.engines.ctranslate2.runtime import Runtime
from inferdiff.models.ctranslate2.folder import Ct2Folder


class PlainestPath:
    def __init__(self, path: Path, device: str, dtype: str) -> None:
        folder = Ct2Folder(path)
        self._truth = Runtime(folder, device, "float32")
        twin = {"files": _nudged(folder)} if dtype == "float32" else {}
        self._plain = Runtime(folder, device, dtype, **twin)

    def rescore(self, trace: Trace) -> Rescored:
        output = (*trace.settings.prefix, *trace.tokens)
        count = len(trace.tokens)
        with _as_reference():
            truth, plain = paired_rows(self._truth, self._plain, trace.prompt, output, count)
            separate = self._truth.folder.encoder_decoder
            chosen = self._truth.logprobs(trace.prompt, [output])[0][-count:] if separate else None
        # A float32 sum over the vocabulary loses about this much, in an order that differs from path to path.
        softmax_error = np.full(count, 2.0**-24 * math.sqrt(truth.shape[-1]))
        return Rescored(truth, plain, trace.precision, len(trace.prompt) + len(output), softmax_error, chosen=chosen)

    def totals(self, prompt: Tokens, outputs: Sequence[Tokens], settings: Decoding) -> list[float]:
        with _as_reference():
            scored = self._truth.logprobs(prompt, [(*settings.prefix, *output) for output in outputs])
        return [float(logprobs[len(settings.prefix) :].sum()) for logprobs in scored]

    def best_tokens(self, tokens: Tokens, count: int) -> Ints:
        with _as_reference():
            best: Ints = self._truth.logits(tokens[:-1], count).argmax(axis=-1)
        return best

    def next_logits(self, prompt: Tokens, outputs: Sequence[Tokens], settings: Decoding) -> tuple[Floats, float]:
        # A search looks at this many continuations of each beam.
        considered = (1 + len(settings.end_tokens)) * settings.width + 1 if isinstance(settings, Beam) else 1
        likeliest = max(considered, LIKELIEST)
        with _as_reference():
            rows = [last_rows(self._truth, prompt, (*settings.prefix, *output), 1, likeliest) for output in outputs]
        return np.concatenate(rows), math.inf

    def settings(self) -> dict[str, float]:
        return {}

    def altered(self, trace: Trace, name: str, value: float, rows: Ints, ids: Ints) -> Floats:
        raise NotRun("only a reference in transformers can change a setting")

    def freely_routed(self, trace: Trace) -> Floats:
        return self.rescore(trace).plain


def _nudged(folder: Ct2Folder) -> dict[str, bytes]:
    """The folder's files by name, with each norm weight moved up or down by one unit in the last place."""
    random = np.random.RandomState(0)
    changed = {}
    for name in folder.variables:
        if name.endswith("/gamma"):
            values = folder.values(name)
            changed[name] = np.nextafter(values, random.choice([-np.inf, np.inf], values.shape).astype(np.float32))
    small = (path for path in folder.path.iterdir() if path.suffix in (".json", ".txt"))
    return {path.name: path.read_bytes() for path in small} | {"model.bin": folder.with_values(changed)}


@contextlib.contextmanager
def _as_reference() -> Iterator[None]:
    try:
        yield
    except Crash as crash:
        raise NotRun(f"the reference pass failed: {crash.reason}") from crash
