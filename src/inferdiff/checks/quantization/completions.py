"""First-line exact match: which lines of source code a model's best tokens spell."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from inferdiff.checks.quantization import passes
from inferdiff.checks.subject import Subject
from inferdiff.core.trace import Floats, Ints, Tokens
from inferdiff.inputs.corpus import Cutter, Window
from inferdiff.judge import loss

MOST_CASES = 2000
_RETOKENIZED = 2
"""Lines of each window that are run again on the engine's own ids, where those differ. Each costs a pass."""

Lines = Sequence[tuple[int, int]]


class Completions:
    def __init__(self, cutter: Cutter) -> None:
        self._cutter = cutter
        self._piece = functools.cache(cutter.standard.piece)

    def enough(self, windows: Iterable[Window]) -> Iterator[Window]:
        """The first windows, until they hold ``MOST_CASES`` lines."""
        cases = 0
        for window in windows:
            yield window
            if (cases := cases + len(self._lines(window))) >= MOST_CASES:
                return

    def cases(self, windows: Sequence[Window]) -> list[Lines]:
        lines = [*map(self._lines, windows)]
        before = itertools.accumulate(map(len, lines), initial=0)
        return [each[: max(0, MOST_CASES - count)] for each, count in zip(lines, before, strict=False)]

    def hits(self, window: Window, lines: Lines, best: Ints) -> Floats:
        spans = (slice(first, last + 1) for first, last in lines)
        return np.array([self._completes(best[span], window.targets[span]) for span in spans], float)

    def lost_to_the_tokenizer(self, subject: Subject, window: Window, lines: Lines, hits: Floats) -> Floats:
        """What the engine loses when its own tokenizer reads the prompt. A prompt that then overflows is a miss."""
        standard, lost = self._cutter.standard, np.zeros(min(len(lines), _RETOKENIZED))
        for index, (first, last) in enumerate(lines[:_RETOKENIZED]):
            start, line = len(window.tokens) - window.scored + first, window.targets[first : last + 1]
            prompt = standard.decode([window.tokens[len(self._cutter.opening) : start]])
            own, expected = (each.encode(prompt, framed=True)[0].tolist() for each in (subject.tokenizer, standard))
            if own != expected:
                fits = 0 < len(own) <= (subject.context or math.inf) - len(line)
                best = passes.logits_of(subject, (*own, *line), len(line)).argmax(-1) if fits else None
                lost[index] = hits[index] - (best is not None and self._completes(best, line))
        return lost

    def _lines(self, window: Window) -> Lines:
        return loss.lines_of([*map(self._piece, window.targets)])

    def _completes(self, best: Ints, actual: Tokens) -> bool:
        return loss.completes(best.tolist(), actual, (self._piece(int(best[-1])), self._piece(actual[-1])))
