"""One pass of the original over a corpus, shared by all of its quantizations. No logits outlive their window."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from inferdiff.checks.subject import Subject
from inferdiff.core.calls import Generate, Score
from inferdiff.core.errors import Finding, NotRun, UsageError
from inferdiff.core.recorder import Recorder
from inferdiff.core.target import Target
from inferdiff.core.trace import Floats, Greedy, Tokens
from inferdiff.inputs.corpus import Window
from inferdiff.judge.loss import Baseline, Scored
from inferdiff.judge.repetition import measure_repetition
from inferdiff.models import memory
from inferdiff.models.text import Text

_CONTINUED_WINDOWS = 4
_PROMPT_TOKENS = 48
_NEW_TOKENS = 24


@dataclass
class Side:
    """What one model made of the corpus."""

    scored: list[Scored] = field(default_factory=list)
    """Its figures for each window."""
    outputs: list[Tokens] = field(default_factory=list)
    """Greedy continuations of the first windows."""
    error: Exception | None = None
    """What ended its part in the pass."""

    def degenerate(self, text: Text) -> int:
        """How many of its outputs are degenerate."""
        return sum(bool(measure_repetition(text.decode(tokens)).flags) for tokens in self.outputs)


@dataclass
class Pass:
    windows: list[Window] = field(default_factory=list)
    original: Side = field(default_factory=Side)
    candidates: dict[Target, Side] = field(default_factory=dict)


def shared_pass(
    subject: Subject, corpus: str, windows: Iterable[Window], *, generates: bool, alone: bool
) -> tuple[Pass, Side]:
    """The pass over the corpus of this name, and the subject's part in it. Its peers take part unless ``alone``."""
    key = subject.sources.require_original().name, subject.target.device, corpus
    passes: dict[Target, Pass] = subject.run_state.corpus_passes.setdefault(key, {})
    if subject.target not in passes:
        peers = [] if alone else [peer for peer in subject.other_quantizations() if peer.target not in passes]
        try:
            new_pass = _run(subject, peers, windows, generates)
        finally:
            for peer in peers:
                peer.close()
        passes |= dict.fromkeys(new_pass.candidates, new_pass)
    own_pass = passes[subject.target]
    side = own_pass.candidates[subject.target]
    if side.error:
        raise side.error
    return own_pass, side


def logits_of(recorder: Recorder, tokens: Tokens, count: int) -> Floats:
    """An engine's logits for the last ``count`` of these tokens."""
    logits: Floats | None = recorder.run(Score.of(tokens[:-1], count)).logits
    assert logits is not None
    return logits


def _run(subject: Subject, peers: list[Subject], windows: Iterable[Window], generates: bool) -> Pass:
    from inferdiff.models import weights  # late: these import torch
    from inferdiff.reference.original import open_original

    files = subject.sources.require_original()
    device = subject.target.device
    # Float32 holds a 16-bit model exactly, and is the fastest on a CPU.
    dtype = "float32" if device == "cpu" else weights.stored_dtype(files.folder).replace("32", "16")
    result = Pass()
    running: list[tuple[Recorder, Side]] = []
    for candidate in (subject, *peers):
        if candidate is not subject and memory.too_large(files.parameters, device, dtype, copies=2):
            break  # the rest get a pass of their own
        with contextlib.suppress(NotRun, UsageError):  # loading it says what is wrong
            if candidate.trimmed_vocabulary != subject.trimmed_vocabulary:
                continue
        side = result.candidates[candidate.target] = Side()
        try:
            candidate.recorder.stop_at(math.inf)  # when time is up, a pass ends between two windows and keeps them
            running.append((candidate.recorder, side))
        except (Finding, NotRun, UsageError) as error:
            side.error = error
    original = open_original(files, device, dtype, subject.options.memory)  # last, as it alone can be streamed

    prompts = []
    for index, window in enumerate(original.ready(windows)):
        running = [(recorder, side) for recorder, side in running if not side.error]
        if not running:
            break
        is_continued = generates and index < _CONTINUED_WINDOWS
        prompt = window.tokens[: -window.scored][-_PROMPT_TOKENS:] if is_continued else ()
        if prompt:
            prompts.append(prompt)
        baseline = Baseline(original.logits(window)[:, : subject.trimmed_vocabulary], window.targets)
        if not np.isfinite(baseline.scored.surprise).all():
            raise NotRun(f"the original's logits are not finite in {dtype}")
        result.windows.append(window)
        result.original.scored.append(baseline.scored)
        for recorder, side in running:
            try:
                side.scored.append(baseline.compare(logits_of(recorder, window.tokens, window.scored)))
                if prompt:
                    side.outputs.append(recorder.run(Generate.of([prompt], Greedy(_NEW_TOKENS)))[0].tokens)
            except (Finding, NotRun) as error:
                side.error = error
        del baseline  # before the next window's logits are made
    # Each new token takes a reading of a streamed original, whose outputs only put a degenerate one in proportion.
    if not original.is_streamed or any(side.degenerate(subject.text) for side in result.candidates.values()):
        result.original.outputs = original.continuations(prompts, _NEW_TOKENS)
    return result
