"""What a quantization costs, with intervals."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from inferdiff.checks.case_space import Case, OneCase
from inferdiff.checks.evidence import Evidence
from inferdiff.checks.quantization import budget, passes
from inferdiff.checks.quantization.completions import Completions, Lines
from inferdiff.checks.quantization.passes import Pass, Side
from inferdiff.checks.subject import Subject
from inferdiff.core import deferral
from inferdiff.core.compared import Against, Aspect
from inferdiff.core.errors import Finding, NotApplicable, NotRun
from inferdiff.core.time_limit import NO_TIME_LEFT
from inferdiff.core.trace import Floats, Ints
from inferdiff.core.words import plural
from inferdiff.inputs.corpus import WINDOW, Cutter, Window
from inferdiff.judge.intervals import MIN_DOCUMENTS, Estimate, mean_of, quantile_of, share_of

_WORST = 5
"""How many of the positions with the largest KL a result shows."""
_CONTEXT_SHOWN = 24
"""Tokens before each of those."""
_MORE_ROUNDS = 2
"""How often more windows are taken to decide a budget. Each round is another chance to err, so there are few."""
_MOST_GROWTH = 16
"""Those rounds take at most this multiple of the profile's windows."""
_MARGIN = 1.5
"""A round takes this multiple of the windows that are estimated to decide the budget."""


def measured(subject: Subject, evidence: Evidence, measure: Callable[[Loss], int | None]) -> OneCase:
    """A measurement as a check. Its one case is what the user asked for: the corpus, how much of it, and the budget."""
    options = subject.options
    asked = {
        "texts": [str(path.absolute()) for path in options.texts],
        "code": options.code and str(options.code.absolute()),
        "windows": options.windows,
        "budget": dict(options.budget),
    }
    return OneCase(lambda case: Loss(subject, evidence, case).decide(measure), asked)


class Loss:
    """Measures a quantized model against its original, on as many windows as it takes to decide the budget."""

    def __init__(self, subject: Subject, evidence: Evidence, asked: Case) -> None:
        self._subject = subject
        self._evidence = evidence
        self._asked = asked
        self._original = subject.sources.require_original_weights()
        if self._original.encoder_decoder:
            raise NotApplicable("the loss of an encoder-decoder model shows in the translation suite")
        self._first_count: int | None = asked["windows"] or subject.effort.windows
        self._count = self._first_count
        """How many windows this round takes. ``None`` takes the whole corpus."""
        self._cutter = Cutter(self._original, subject.sources.text, min(WINDOW, subject.context or WINDOW))
        self._completions = Completions(self._cutter)

    def decide(self, measure: Callable[[Loss], int | None]) -> None:
        """Run ``measure`` in rounds. It returns how many windows would decide a budget that it left open."""
        needed = measure(self)
        if self._asked["windows"] or not self._first_count:
            return
        count = self._first_count
        most = _MOST_GROWTH * count
        for _ in range(_MORE_ROUNDS):
            used = self._evidence.cases
            if self._evidence.time_is_up() or not needed:
                return
            if used < count or max(needed, used + 1) > most:
                return  # the corpus is used up, or it would take too long
            count = self._count = min(most, math.ceil(_MARGIN * needed))
            self._evidence.incomplete = None
            self._evidence.note(f"{used:,} windows did not decide the budget, so more were taken.")
            needed = measure(self)

    def on_text(self) -> int | None:
        if texts := self._asked["texts"]:
            from_texts = itertools.islice(self._cutter.text([Path(text) for text in texts]), self._count)
            shared, side = self._pass("text", from_texts, generates=False)
        else:
            shared, side = self._pass("code", self._code(), generates=True)
        windows = shared.windows
        pairs = list(zip(side.scored, shared.original.scored, strict=True))
        kl = _by_document(windows, (quantized.kl for quantized in side.scored))
        flips = _by_document(windows, (quantized.best != original.best for quantized, original in pairs))
        surprise = _by_document(windows, (quantized.surprise - original.surprise for quantized, original in pairs))
        figures = {
            "kl": mean_of(kl),
            "kl99": quantile_of(kl, 0.99),
            "flips": share_of(flips),
            "perplexity": mean_of(surprise).mapped(math.exp),
        }
        self._evidence.details["loss"] = self._about(shared) | {
            "perplexities": [_perplexity(shared.original), _perplexity(side)],
            "worst": self._worst_positions(shared, side),
        }
        return budget.are_within(self._asked["budget"], figures, self._evidence, "loss")

    def on_code(self) -> int | None:
        shared, side = self._pass("code", self._code(), generates=True)
        windows = shared.windows
        lines = self._completions.cases(windows)
        if not any(lines):
            raise NotRun("the source files have no whole lines to complete")

        def hits(best: Iterable[Ints]) -> list[Floats]:
            return [*map(self._completions.hits, windows, lines, best)]

        def drop(before: Sequence[Floats], after: Sequence[Floats]) -> Estimate:
            return share_of(_by_document(windows, map(np.subtract, before, after)))

        original = hits(scored.best for scored in shared.original.scored)
        engine = hits(scored.best for scored in side.scored)
        if not any(map(np.any, original)):
            raise NotRun("the original completes no line exactly, so no drop could show")
        dequantized = hits(self._best_of_the_reference(windows))
        split = {"weights": drop(original, dequantized), "runtime": drop(dequantized, engine)}
        if "tokenizer" in self._subject.pairing.offers & self._subject.plugin.offers:
            try:
                split["tokenizer"] = self._lost_to_the_tokenizer(windows, lines, engine)
            except NotRun as reason:
                self._evidence.note(f"The tokenizer's share was not measured: {reason}.")
        self._evidence.details["completions"] = self._about(shared) | {
            "cases": sum(map(len, lines)),
            "exact": [float(np.concatenate(original).mean()), float(np.concatenate(engine).mean())],
            "split": {name: asdict(estimate) for name, estimate in split.items()},
            "generations": len(side.outputs),
            "degenerate": self._degenerate_outputs(shared.original, side),
        }
        figures = {"exact": drop(original, engine)}
        return budget.are_within(self._asked["budget"], figures, self._evidence, "completions")

    def _lost_to_the_tokenizer(self, windows: list[Window], lines: list[Lines], hits: list[Floats]) -> Estimate:
        subject = self._subject
        lost = (
            self._completions.lost_to_the_tokenizer(subject.recorder, subject.tokenizer, subject.context, *of_a_window)
            for of_a_window in zip(windows, lines, hits, strict=True)
        )
        return mean_of(_by_document(windows, lost))

    def _degenerate_outputs(self, original: Side, side: Side) -> list[int | None]:
        """The counts of both. That of the original is ``None`` if it has not generated."""
        text = self._subject.text
        return [original.degenerate(text) if original.outputs else None, side.degenerate(text)]

    def _best_of_the_reference(self, windows: Sequence[Window]) -> list[Ints]:
        """The reference's greedy choices. If it is streamed, the windows share their sweeps."""
        reference = self._subject.reference

        def best_in(window: Window) -> Ints:
            return reference.best_tokens(window.tokens, window.scored)

        return self._subject.deferral.until_answered(lambda: deferral.each(best_in, windows))

    def _pass(self, corpus: str, windows: Iterable[Window], *, generates: bool) -> tuple[Pass, Side]:
        shared, side = passes.shared_pass(
            self._subject,
            f"{corpus} {self._count}",
            self._in_time(windows),
            generates=generates,
            alone=self._count != self._first_count,
        )
        if not all(np.isfinite(scored.surprise).all() for scored in side.scored):
            raise Finding("scores", "The quantized model's logits are not finite. The original's are.")
        if not shared.windows:
            raise NotRun("not enough evidence: no file has 32 tokens")
        self._evidence.cases = len(shared.windows)
        # A later round has the windows of the round before, and more.
        positions = sum(window.scored for window in shared.windows)
        self._evidence.record(Aspect.LOSS, Against.MODEL, positions - self._evidence.count(Aspect.LOSS))
        return shared, side

    def _in_time(self, windows: Iterable[Window]) -> Iterator[Window]:
        """The windows that ``--minutes`` has time for. The intervals then tell what those are worth."""
        for count, window in enumerate(windows):
            if count and self._evidence.time_is_up():
                self._evidence.note(f"{NO_TIME_LEFT} for more than {plural(count, 'window')}.")
                return
            yield window

    def _code(self) -> Iterator[Window]:
        folder = self._asked["code"] and Path(self._asked["code"])
        windows = itertools.islice(self._cutter.code(folder, self._subject.options.seed), self._count)
        return self._completions.enough(windows)

    def _worst_positions(self, shared: Pass, side: Side) -> list[dict[str, Any]]:
        """The positions with the largest KL, at most one in each window, with the token that each model picks."""
        peaks = [
            (float(scored.kl.max()), index, int(scored.kl.argmax()))
            for index, scored in enumerate(side.scored)
            if scored.kl is not None
        ]
        standard = self._cutter.standard
        worst = []
        for kl, index, position in sorted(peaks, reverse=True)[:_WORST]:
            window = shared.windows[index]
            before = window.tokens[: len(window.tokens) - window.scored + position]
            worst.append(
                {
                    "kl": kl,
                    "context": standard.decode([before[-_CONTEXT_SHOWN:]])[0],
                    "original": standard.piece(int(shared.original.scored[index].best[position])),
                    "quantized": standard.piece(int(side.scored[index].best[position])),
                }
            )
        return worst

    def _about(self, shared: Pass) -> dict[str, Any]:
        return {"original": self._original.name, "bytes": self._subject.candidate.size, "windows": len(shared.windows)}


def _perplexity(side: Side) -> float:
    return math.exp(np.concatenate([scored.surprise for scored in side.scored]).mean())


def _by_document(windows: Sequence[Window], values_by_window: Iterable[Any]) -> list[Floats]:
    """The values of each document, which is a file. With too few files, as with one long text, it is a window."""
    by_file = len({window.document for window in windows}) >= MIN_DOCUMENTS
    documents = defaultdict(list)
    for index, (window, values) in enumerate(zip(windows, values_by_window, strict=True)):
        if len(values):
            documents[window.document if by_file else index].append(values)
    return [np.concatenate(parts).astype(np.float32) for parts in documents.values()]
