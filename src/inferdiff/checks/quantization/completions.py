"""First-line exact match: which lines of source code a model's best tokens spell."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from inferdiff.checks.quantization import passes
from inferdiff.core.interfaces import Tokenizer
from inferdiff.core.recorder import Recorder
from inferdiff.core.trace import Floats, Ints, Tokens
from inferdiff.inputs.corpus import Cutter, Window
from inferdiff.judge import loss

MOST_CASES = 2000
_RETOKENIZED = 2
"""Lines of each window that are run again on the engine's own ids, where those differ. Each costs a pass."""

Lines = Sequence[tuple[int, int]]
"""The first and the last token of each line, as indices into a window's targets."""


class Completions:
    def __init__(self, cutter: Cutter) -> None:
        self._cutter = cutter
        self._piece = functools.cache(cutter.standard.piece)

    def enough(self, windows: Iterable[Window]) -> Iterator[Window]:
        """The first windows, until they hold ``MOST_CASES`` lines."""
        cases = 0
        for window in windows:
            yield window
            cases += len(self._lines(window))
            if cases >= MOST_CASES:
                return

    def cases(self, windows: Sequence[Window]) -> list[Lines]:
        """The lines to complete in each window, and ``MOST_CASES`` in all."""
        cases = []
        room = MOST_CASES
        for window in windows:
            cases.append(self._lines(window)[:room])
            room -= len(cases[-1])
        return cases

    def hits(self, window: Window, lines: Lines, best: Ints) -> Floats:
        """For each line, 1 if the model's ``best`` tokens spell it, and else 0."""
        spans = (slice(first, last + 1) for first, last in lines)
        return np.array([self._completes(best[span], window.targets[span]) for span in spans], float)

    def lost_to_the_tokenizer(
        self, recorder: Recorder, tokenizer: Tokenizer, context: int | None, window: Window, lines: Lines, hits: Floats
    ) -> Floats:
        """The hits that the engine loses when its own tokenizer reads the prompt. A prompt that overflows is a miss."""
        standard = self._cutter.standard
        lost = np.zeros(min(len(lines), _RETOKENIZED))
        for index, (first, last) in enumerate(lines[:_RETOKENIZED]):
            line = window.targets[first : last + 1]
            start = len(window.tokens) - window.scored + first
            prompt = standard.decode([window.tokens[len(self._cutter.opening) : start]])
            own_ids = tokenizer.encode(prompt, framed=True)[0].tolist()
            if own_ids == standard.encode(prompt, framed=True)[0].tolist():
                continue
            is_a_hit = False
            if own_ids and (not context or len(own_ids) + len(line) <= context):
                best = passes.logits_of(recorder, (*own_ids, *line), len(line)).argmax(-1)
                is_a_hit = self._completes(best, line)
            lost[index] = hits[index] - is_a_hit
        return lost

    def _lines(self, window: Window) -> Lines:
        return loss.lines_of([*map(self._piece, window.targets)])

    def _completes(self, best: Ints, line: Tokens) -> bool:
        return loss.completes(best.tolist(), line, (self._piece(int(best[-1])), self._piece(line[-1])))
