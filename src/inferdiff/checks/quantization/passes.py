"""One pass of the original over a corpus, shared by all of its quantizations. No logits outlive their window."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from inferdiff.checks.subject import Subject
from inferdiff.core.errors import Finding, NotRun, UsageError
from inferdiff.core.interfaces import Engine
from inferdiff.core.recorder import Recorder
from inferdiff.core.target import Target
from inferdiff.core.trace import Floats, Greedy, Tokens
from inferdiff.engines.transformers.engine import TransformersEngine
from inferdiff.inputs.corpus import Window
from inferdiff.judge.loss import Baseline, Scored
from inferdiff.models import memory, weights
from inferdiff.models.files import ModelFiles

_GENERATIONS, _PROMPT, _NEW_TOKENS = 4, 48, 24


@dataclass
class Side:
    scored: list[Scored] = field(default_factory=list)
    """For each window."""
    outputs: list[Tokens] = field(default_factory=list)
    """Greedy continuations of the first windows."""
    error: Exception | None = None


@dataclass
class Pass:
    windows: list[Window] = field(default_factory=list)
    original: Side = field(default_factory=Side)
    candidates: dict[Target, Side] = field(default_factory=dict)


class _Original(TransformersEngine):
    def __init__(self, files: ModelFiles, device: str, dtype: str) -> None:
        if scratch := memory.offload_folder(files.parameters, device, dtype):
            from inferdiff.reference.offloading import load_offloaded

            self._adopt(load_offloaded(files.folder, device, dtype, scratch), dtype)
        else:
            super().__init__(files.folder, device, dtype)


def shared_pass(
    subject: Subject, corpus: str, windows: Iterable[Window], *, generates: bool, alone: bool
) -> tuple[Pass, Side]:
    """The pass over the corpus of this name, and the subject's part in it. Its peers take part unless ``alone``."""
    done: list[Pass] = subject.shared.setdefault(
        (subject.sources.require_original().name, subject.target.device, corpus), []
    )
    found = next((each for each in done if subject.target in each.candidates), None)
    if found is None:
        peers = [] if alone else subject.peers()
        waiting = [peer for peer in peers if not any(peer.target in each.candidates for each in done)]
        try:
            done.append(found := _run(subject, waiting, windows, generates))
        finally:
            for peer in waiting:
                peer.close()
    if error := found.candidates[subject.target].error:
        raise error
    return found, found.candidates[subject.target]


def logits_of(subject: Subject, tokens: Tokens, count: int) -> Floats:
    """The engine's logits for the last ``count`` of these tokens."""
    logits = _recorded(subject).prefill(tokens[:-1], count, None).logits
    assert logits is not None
    return logits


def _recorded(subject: Subject) -> Engine:
    """So that a crash names its call. The subject's own recorder would load a reference."""
    return cast(Engine, Recorder(subject.bare_engine))


def _run(subject: Subject, peers: list[Subject], windows: Iterable[Window], generates: bool) -> Pass:
    files, device = subject.sources.require_original(), subject.target.device
    # Float32 holds a 16-bit model exactly, and is the fastest on a CPU.
    dtype = "float32" if device == "cpu" else weights.stored_dtype(files.folder).replace("32", "16")
    result, live = Pass(), []
    for each in (subject, *peers):
        if each is not subject and memory.too_large(files.parameters, device, dtype, copies=2):
            break  # the rest get a pass of their own
        with contextlib.suppress(NotRun, UsageError):  # loading it says what is wrong
            if each.trimmed_vocabulary != subject.trimmed_vocabulary:
                continue
        result.candidates[each.target] = side = Side()
        try:
            live.append((each, side, _recorded(each)))
        except (Finding, NotRun, UsageError) as error:
            side.error = error
    original = _Original(files, device, dtype)  # last, as it alone can be offloaded
    for index, window in enumerate(itertools.takewhile(lambda _: any(not s.error for _, s, _ in live), windows)):
        prompt = window.tokens[: -window.scored][-_PROMPT:] if generates and index < _GENERATIONS else None
        try:
            logits = original.prefill(window.tokens[:-1], window.scored, None).logits
            if prompt:
                result.original.outputs.append(original.generate([prompt], Greedy(_NEW_TOKENS))[0].tokens)
        except Finding as crash:
            raise NotRun(f"the original failed: {crash.reason}") from crash
        assert logits is not None
        baseline = Baseline(logits[:, : subject.trimmed_vocabulary], window.targets)
        if not np.isfinite(baseline.scored.surprise).all():
            raise NotRun(f"the original's logits are not finite in {dtype}")
        result.windows.append(window)
        result.original.scored.append(baseline.scored)
        for each, side, engine in (member for member in live if not member[1].error):
            try:
                side.scored.append(baseline.compare(logits_of(each, window.tokens, window.scored)))
                if prompt:
                    side.outputs.append(engine.generate([prompt], Greedy(_NEW_TOKENS))[0].tokens)
            except (Finding, NotRun) as error:
                side.error = error
    return result
