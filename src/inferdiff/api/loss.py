"""Measure what a lossy model or function costs against its original."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from inferdiff.agreement import Figure, Loss, NotCompared
from inferdiff.api import prompts, sides, untouched
from inferdiff.api.candidates import core_of
from inferdiff.core.errors import NotRun, UsageError
from inferdiff.core.scratch import Scratch
from inferdiff.core.trace import Floats
from inferdiff.engines import outputs
from inferdiff.engines.transformers import hub_kernels
from inferdiff.engines.transformers.loading import describe, load
from inferdiff.inputs.corpus import WINDOW, Window, sequences_for
from inferdiff.judge.intervals import mean_of, quantile_of, share_of
from inferdiff.judge.loss import Baseline
from inferdiff.models.text import Text
from inferdiff.reference.precise import without_optional_kernels

__tracebackhide__ = True

_SHORTEST = 4


def measure(reference: Any, candidate: Any, texts: Any, tokenizer: Any, windows: object) -> Loss | Exception:
    """What ``measure_loss`` returns or raises. Errors are returned, so that tracebacks start at the caller's line."""
    try:
        if type(windows) is not int or windows < 1:
            raise UsageError(f"windows is a whole number, 1 or more, and not {windows!r}.")
        if not callable(candidate):
            raise TypeError("The candidate is a loaded model or a function. `inferdiff compare` measures a file.")
        with untouched.process(), Scratch() as scratch:
            with untouched.own_work():
                original, text = _original(reference, scratch, tokenizer)
                info = describe(core_of(original))
                if info.encoder_decoder:
                    raise NotRun("the loss of an encoder-decoder model shows in the translation suite")
                length = min(WINDOW, info.context or WINDOW)
                cut = list(itertools.islice(_windows(texts, text, info.vocabulary, length), windows))
            return _loss(_plain_logits_of(original, info.vocabulary), _logits_of(candidate, info.vocabulary), cut)
    except NotRun as reason:
        return NotCompared(f"No measurement: {reason}.")
    except UsageError as error:
        return ValueError(str(error))


def _original(reference: Any, scratch: Path, tokenizer: Any) -> tuple[Any, Text]:
    given = None if tokenizer is None else prompts.GivenText(tokenizer)
    if isinstance(reference, sides.NAMES):
        files = sides.checkpoint(str(reference), scratch)
        return load(files.folder, "cpu", "float32"), given or files.text()
    if not isinstance(reference, torch.nn.Module) or core_of(reference) is None:
        raise TypeError("The reference is a model of transformers that generates text, its folder or its hub id.")
    return reference, given or sides.text_beside(reference)


def _windows(texts: Any, text: Text, vocabulary: int, length: int) -> Iterator[Window]:
    if texts is None:
        if not text.can_encode:
            raise UsageError("The reference has no tokenizer: pass tokenizer=, or texts= with token ids.")
        yield from (Window("", tuple(ids)) for ids in sequences_for(text, vocabulary, length, 0))
        return
    for index, given in enumerate(prompts.read(texts)):
        ids = given if isinstance(given, tuple) else tuple(text.encode(given.content))
        if len(ids) < _SHORTEST or not all(0 <= token < vocabulary for token in ids):
            raise UsageError(f"texts[{index}] needs {_SHORTEST} tokens or more, with the ids 0 to {vocabulary - 1}.")
        for start in range(0, max(1, len(ids) - length + 1), length):
            yield Window("", ids[start : start + length])


def _logits_of(side: Any, vocabulary: int) -> Callable[[Window], Floats]:
    core = core_of(side) if isinstance(side, torch.nn.Module) else None

    def logits(window: Window) -> Floats:
        fed = list(window.tokens[:-1])
        with untouched.evaluating(side) if core else contextlib.nullcontext():
            returned = side(torch.tensor([fed], device=core.device), use_cache=False) if core else side(fed)
        try:
            return outputs.logits_of(getattr(returned, "logits", returned), len(fed), vocabulary)[-window.scored :]
        except outputs.Malformed as error:
            raise UsageError(f"For {len(fed)} token ids, the candidate returned {error}.") from None

    return logits


def _plain_logits_of(original: Any, vocabulary: int) -> Callable[[Window], Floats]:
    """The original's logits on plain kernels. It may also be the candidate, so they are off only during each pass."""
    logits = _logits_of(original, vocabulary)

    def plain_logits(window: Window) -> Floats:
        with hub_kernels.switched_off(original), without_optional_kernels(core_of(original)):
            return logits(window)

    return plain_logits


def _loss(original: Callable[[Window], Floats], candidate: Callable[[Window], Floats], windows: list[Window]) -> Loss:
    kl = []
    flips = []
    surprises = []
    for window in windows:
        with untouched.own_work():
            baseline = Baseline(original(window), window.targets)
        scored = baseline.compare(candidate(window))
        assert scored.kl is not None
        if not math.isfinite(scored.kl.sum()):
            raise NotRun("the logits of one of the two are not finite")
        kl.append(scored.kl)
        flips.append((scored.best != baseline.scored.best).astype("float32"))
        surprises.append(scored.surprise - baseline.scored.surprise)
    estimates = {
        "kl": mean_of(kl),
        "kl99": quantile_of(kl, 0.99),
        "flips": share_of(flips),
        "perplexity": mean_of(surprises).mapped(math.exp),
    }
    figures = {
        name: Figure(value=estimate.value, low=estimate.low, high=estimate.high) for name, estimate in estimates.items()
    }
    return Loss(**figures, positions=sum(map(len, kl)))
