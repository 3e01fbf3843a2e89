"""Record every module's values for one sequence, in the engine and in the reference, so that they can be compared.

The engine may compute a sequence in many passes, padded, and in a row that changes with each step of a search.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch

from inferdiff.core.activations import Layout, Layouts, Site, Sketches
from inferdiff.core.errors import NotRun
from inferdiff.core.trace import Floats, Trace
from inferdiff.engines.transformers.loading import decoder_start
from inferdiff.engines.transformers.watching import Seen, Watcher

_WIDTH = 16
_PROBES = ((2, 5, 4), (3, 7, 11))
"""Rows, tokens and source tokens of two passes. How an axis changes between them tells what it holds."""
_AXES = {(2, 3): "rows", (5, 7): "tokens", (10, 21): "flat"}
_SOURCE_AXES = {(4, 11): "tokens", (8, 33): "flat"}

Piece = tuple[Seen, int, int, int]
"""A pass, the sequence's row in it, the position of its first column, and how many columns are the sequence's."""


def layouts(reference: Any) -> Layouts:
    """What each axis of each module's tensors holds, found from two passes of different sizes."""
    first, second = (_shapes(reference, *sizes) for sizes in _PROBES)
    head = reference.model.get_output_embeddings()
    heads = {"", *(name for name, module in reference.model.named_modules() if module is head)}
    by_site = {}
    for site, (shape, callers, seen) in first.items():
        pairs = list(itertools.zip_longest(shape, second[site][0])) if site in second else []
        of_source = any(pair in _SOURCE_AXES for pair in pairs)
        module = site.visit.module
        by_site[site] = Layout(_axes(pairs), of_source, callers, seen.visits[module], module in heads)
    return by_site


def of_reference(reference: Any, trace: Trace, known: Layouts) -> tuple[Sketches, Sketches]:
    """The reference's sketches of a trace: in higher precision, and in the trace's own."""
    keep = functools.partial(_sketch, known, len(trace.prompt))
    passes = reference.truth_and_plain(trace)  # this may run a trial, which must not be watched
    with Watcher(reference.truth, keep).watching() as truth, Watcher(reference.model, keep).watching() as plain:
        reference.run_here(*passes)
    length = len(_fed(reference.model, trace))
    wide, narrow = (
        _joined([(seen, 0, 0, length) for seen in side.passes], known, length, len(trace.prompt))
        for side in (truth, plain)
    )
    return wide, narrow


def of_engine(engine: Any, method: str, arguments: dict[str, Any], row: int, trace: Trace, known: Layouts) -> Sketches:
    """The engine's sketches, from running the call that gave ``trace`` again. ``row`` is its prompt's in the batch."""
    widest = max(map(len, arguments.get("prompts", [trace.prompt])))
    outputs = []
    generate = engine._generate

    def remembered(*given: Any, **more: Any) -> Any:
        outputs.append(generate(*given, **more))
        return outputs[-1]

    drafts = bool(getattr(trace.settings, "draft", None))
    watcher = Watcher(engine.model, functools.partial(_sketch, known, widest), rewinds=drafts)
    with mock.patch.object(engine, "_generate", remembered), watcher.watching():
        getattr(engine, method)(**arguments)
    passes = [seen for seen in watcher.passes if not seen.encoder]
    rows = _beam_rows(outputs[-1][0], outputs[-1][1], row, trace) if method == "search" else None
    fed = _fed(engine.model, trace)
    padding = 0 if engine.model.config.is_encoder_decoder else widest - len(trace.prompt)
    if drafts:
        possible_starts = [[seen.cached for seen in passes]]
    else:
        continuing = [0, *itertools.accumulate(len(seen.ids[0]) for seen in passes)]
        restarting = [0] * len(passes)  # a model without a cache is fed the whole sequence at each step
        possible_starts = [continuing, restarting]
    for starts in possible_starts:
        shifted = [start - padding for start in starts]
        pieces = list(_pieces(passes, rows or [row] * len(passes), shifted, fed))
        whole = all(count == min(len(seen.ids[0]), len(fed) - start) for seen, _, start, count in pieces)
        covered = {position for _, _, start, count in pieces for position in range(start, start + count)}
        if (whole or drafts) and covered >= set(range(len(fed))):
            encoder = [(seen, row, 0, 0) for seen in watcher.passes if seen.encoder][:1]
            return _joined(encoder + pieces, known, len(fed), len(trace.prompt))
    raise NotRun("the engine did not feed the same tokens again")


def _shapes(reference: Any, rows: int, tokens: int, source: int) -> dict[Site, Any]:
    """For each site in one pass of these sizes: its tensor's shape, the modules that called it, and the pass."""
    model = reference.model
    shapes: dict[Site, Any] = {}

    def keep(site: Site, value: torch.Tensor, seen: Seen) -> None:
        shapes[site] = tuple(value.shape), tuple(watcher.inside[:-1]), seen

    prompt, rest = (source, tokens - 1) if model.config.is_encoder_decoder else (tokens, 0)
    watcher = Watcher(model, keep)
    with watcher.watching():
        reference.run_plainly(tuple(range(3, 3 + prompt)), ((3,) * rest,) * rows, tokens)
    return shapes


def _axes(pairs: Sequence[tuple[int, int]]) -> tuple[int | str, ...]:
    """The name or fixed size of each axis, given its sizes in the two passes. Empty if that cannot be told."""
    named = [(_AXES | _SOURCE_AXES).get(pair, pair[0] if pair[0] == pair[1] else None) for pair in pairs]
    if None in named or named.count("tokens") + named.count("flat") != 1:
        return ()
    if named[0] == 1 and "rows" not in named and "flat" not in named:  # one row for all, unless they are padded
        named[0] = "rows"
    return tuple(filter(None, named))


def _sketch(known: Layouts, source: int, site: Site, value: torch.Tensor, seen: Seen) -> Floats | None:
    """A tensor as rows by tokens by random projections, if it has the layout that the reference's has."""
    layout = known.get(site)
    if layout is None or not layout.axes or len(layout.axes) != value.ndim:
        return None
    sizes = dict(zip(layout.axes, value.shape, strict=True))
    if any(isinstance(axis, int) and axis != size for axis, size in zip(layout.axes, value.shape, strict=True)):
        return None
    length = source if layout.of_source or seen.encoder else len(seen.ids[0])
    tokens = sizes.get("tokens", length)
    if (tokens != length and not layout.last_only) or sizes.get("flat", 0) % length:
        return None
    first = [layout.axes.index(axis) for axis in ("rows", "flat", "tokens") if axis in sizes]
    features = math.prod(axis for axis in layout.axes if isinstance(axis, int))
    values = value.movedim(first, list(range(len(first)))).reshape(-1, tokens, features).double()
    sketch = (values @ _projection(features, value.device)).cpu().numpy()
    return np.where(np.isfinite(sketch), sketch, np.inf)


@functools.lru_cache(maxsize=32)
def _projection(features: int, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.random.RandomState(0).standard_normal((features, _WIDTH))).to(device)


def _fed(model: Any, trace: Trace) -> list[int]:
    """The tokens that the decoder was fed for a trace."""
    start = [decoder_start(model)] if model.config.is_encoder_decoder else trace.prompt
    return [*start, *trace.settings.prefix, *trace.tokens[:-1]]


def _beam_rows(output: Any, start: int, row: int, trace: Trace) -> list[int] | None:
    """The row that the beam was in at each step."""
    if getattr(output, "beam_indices", None) is None:
        return None
    width = getattr(trace.settings, "width", 1)
    count = len(trace.tokens)
    for index in range(row * width, (row + 1) * width):
        rows: list[int] = output.beam_indices[index, :count].tolist()
        if tuple(output.sequences[index, start : start + count].tolist()) == trace.tokens and min(rows) >= 0:
            return rows
    raise NotRun("the engine did not find the same beam again")


def _pieces(passes: Sequence[Seen], rows: Sequence[int], starts: Sequence[int], fed: list[int]) -> Iterator[Piece]:
    """The part of each pass that fed the sequence's own tokens. A negative position is padding."""
    for seen, row, start in zip(passes, rows, starts, strict=False):
        if start < len(fed) and row < len(seen.ids):
            count = 0
            for position, token in zip(range(start, len(fed)), seen.ids[row], strict=False):
                if position >= 0 and fed[position] != token:
                    break
                count += 1
            yield seen, row, start, count


def _joined(pieces: Sequence[Piece], known: Layouts, length: int, source: int) -> Sketches:
    """The sketches of a whole sequence, put together from its passes. A position that none has fed is NaN."""
    joined: Sketches = {}
    for seen, row, start, count in pieces:
        for site, sketch in seen.values.items():
            layout = known[site]
            if seen.visits[site.visit.module] != layout.visits or 1 < len(sketch) <= row:
                continue
            own = sketch[row if len(sketch) > 1 else 0]
            if layout.of_source or seen.encoder:
                joined.setdefault(site, own[:source])
                continue
            first = start + len(seen.ids[0]) - len(own)
            positions = np.arange(max(first, 0), start + count)
            joined.setdefault(site, np.full((length, _WIDTH), np.nan))[positions] = own[positions - first]
    return joined
