"""What a tokenizer's wrong ids do to the model's predictions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from inferdiff import cache
from inferdiff.core.budget import SMALL
from inferdiff.core.errors import NotRun
from inferdiff.core.interfaces import Reference
from inferdiff.core.trace import Floats, Forced, Ints, Tokens
from inferdiff.judge.exact import first_difference
from inferdiff.judge.floor import log_softmax
from inferdiff.models import memory
from inferdiff.models.standard import Standard, frame_of

if TYPE_CHECKING:
    from inferdiff.models.files import ModelFiles

_MOST_TEXTS = 4
_MOST_TOKENS = 512
_TOKENS_BEFORE = 40
_TOKENS_AFTER = 8
"""The model is given so many tokens before and after a mismatch."""

Encode = Callable[[Sequence[str]], list[Ints]]


def load_model(files: ModelFiles, device: str, cap: int | None) -> Reference:
    """The original in memory. ``cap`` is that of ``--memory``. No verdict needs this, so it is never streamed."""
    from inferdiff.reference.truth import TransformersReference  # late: it imports torch

    if not files.parameters:
        raise NotRun("the original is not a model that generates text")
    if reason := memory.too_large(files.parameters, device, "float32"):
        raise NotRun(reason)
    if cap is not None and memory.must_stream(files.parameters, "float32", cap):
        raise NotRun("the original does not fit within --memory")
    files.fetch_weights()
    store = None if files.parameters < SMALL else cache.passes()
    room = memory.room_for_reference(files.parameters, device, "float32", cap)
    resident = memory.holds_a_wide_copy(files.parameters, "float32", room)
    return TransformersReference(files.folder, device, "float32", resident_truth=resident, store=store)


def changed_by(model: Reference, texts: Sequence[str], encode: Encode, standard: Standard) -> dict[str, Any] | None:
    """Give the model both tokenizers' ids for texts on which they differ, and compare what it predicts next."""
    excerpts = [_first_differing_lines(text, encode, standard) for text in texts[:_MOST_TEXTS]]
    opening, _ = frame_of(standard)

    def next_logprobs(ids: Tokens) -> Floats:
        logits, _ = model.next_logits((*opening, *ids), [()], Forced(1))
        return np.asarray(log_softmax(logits)[0])

    divergences = []
    flips = 0
    for actual_ids, expected_ids in zip(encode(excerpts), standard.encode(excerpts), strict=True):
        both_fit = all(0 < len(ids) <= _MOST_TOKENS for ids in (actual_ids, expected_ids))
        if not both_fit or np.array_equal(actual_ids, expected_ids):
            continue
        actual, expected = map(next_logprobs, _around_mismatch(actual_ids.tolist(), expected_ids.tolist()))
        divergences.append(float(np.nansum(np.exp(expected) * (expected - actual))))
        flips += int(actual.argmax() != expected.argmax())
    if not divergences or not np.isfinite(divergences).all():
        return None
    return {
        "prompts": len(divergences),
        "mean_kl": _rounded(float(np.mean(divergences))),
        "largest_kl": _rounded(max(divergences)),
        "flips": flips,
    }


def _first_differing_lines(text: str, encode: Encode, standard: Standard) -> str:
    """The first three lines in a row on which the two differ, or else the whole text."""
    lines = text.splitlines(keepends=True)
    windows = ["".join(lines[max(0, end - 3) : end]) for end in range(1, len(lines) + 1)]
    for window, actual, expected in zip(windows, encode(windows), standard.encode(windows), strict=True):
        if not np.array_equal(actual, expected):
            return window.rstrip() or text
    return text.rstrip() or text


def _around_mismatch(actual: list[int], expected: list[int]) -> tuple[Tokens, Tokens]:
    """Both sequences, cut a few tokens after they agree again, so that both end at the same character."""
    first = first_difference(actual, expected) or 0
    start = max(0, first - _TOKENS_BEFORE)
    shared_end = first_difference(actual[first:][::-1], expected[first:][::-1]) or 0
    cut = max(0, shared_end - _TOKENS_AFTER)
    return tuple(actual[start : len(actual) - cut]), tuple(expected[start : len(expected) - cut])


def _rounded(divergence: float) -> float:
    """To three digits. Rounding can make a divergence of nearly zero negative."""
    return float(f"{max(divergence, 0):.3g}")
