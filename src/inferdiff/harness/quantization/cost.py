"""What a quantization costs, with intervals, against the user's budget."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from inferdiff.errors import Finding, NotApplicable, NotRun
from inferdiff.formats.ctranslate2 import Ct2Folder
from inferdiff.formats.gguf import GgufFile
from inferdiff.harness.judging import Judge
from inferdiff.harness.quantization import passes
from inferdiff.harness.quantization.corpus import WINDOW, Cutter, Window
from inferdiff.harness.quantization.passes import Pass, Side
from inferdiff.judge import loss
from inferdiff.judge.intervals import MIN_DOCUMENTS, Estimate, mean_of, quantile_of, share_of
from inferdiff.judge.repetition import measure_repetition
from inferdiff.models.files import ModelFiles
from inferdiff.report.loss import LABELS, figure
from inferdiff.report.summary import plural
from inferdiff.trace import Floats, Ints, Tokens

MOST_CASES = 2000
_WORST = 5
_RETOKENIZED = 2
"""Lines of each window that are run again on the engine's own ids, where those differ. Each costs a pass."""


class Cost:
    def __init__(self, judge: Judge) -> None:
        self._subject = subject = judge.subject
        self._evidence = judge.evidence
        self._original = subject.sources.require_original()
        if self._original.encoder_decoder:
            raise NotApplicable("the loss of an encoder-decoder model shows in the translation suite")
        options = subject.options
        self._asked = options.replay or {
            "texts": [str(path.absolute()) for path in options.texts],
            "code": options.code and str(options.code.absolute()),
            "windows": options.windows,
            "budget": dict(options.budget),
        }
        self._count: int | None = self._asked["windows"] or subject.effort.windows
        self._cutter = Cutter(self._original, subject.sources.text, min(WINDOW, subject.context or WINDOW))
        self._piece = functools.cache(self._cutter.standard.piece)

    def on_text(self) -> None:
        if texts := self._asked["texts"]:
            windows = itertools.islice(self._cutter.text([Path(text) for text in texts]), self._count)
            found, side = self._pass("text", windows, generates=False)
        else:
            found, side = self._pass("code", self._code(), generates=True)
        pairs = list(zip(side.scored, found.original.scored, strict=True))
        kl = _by_document(found.windows, (ours.kl for ours, _ in pairs))
        figures = {
            "kl": mean_of(kl),
            "kl99": quantile_of(kl, 0.99),
            "flips": share_of(_by_document(found.windows, (ours.best != theirs.best for ours, theirs in pairs))),
            "perplexity": mean_of(_by_document(found.windows, (a.surprise - b.surprise for a, b in pairs))).mapped(
                math.exp
            ),
        }
        self._evidence.details["loss"] = self._about(found) | {
            "perplexities": [
                math.exp(np.concatenate([s.surprise for s in each.scored]).mean()) for each in (found.original, side)
            ],
            "worst": self._worst(found, side),
        }
        self._judge("loss", figures)

    def on_code(self) -> None:
        found, side = self._pass("code", self._code(), generates=True)
        lines = self._first_lines(found.windows)
        if not any(lines):
            raise NotRun("the source files have no whole lines to complete")
        if not any(map(np.any, map(self._hits, found.windows, lines, (each.best for each in found.original.scored)))):
            raise NotRun("the original completes no line exactly, so no drop could show")
        dequantized = (self._subject.reference.best_tokens(each.tokens, each.scored) for each in found.windows)
        chosen = ([each.best for each in found.original.scored], dequantized, [each.best for each in side.scored])
        original, weights, engine = ([*map(self._hits, found.windows, lines, best)] for best in chosen)

        def drop(before: Sequence[Floats], after: Sequence[Floats]) -> Estimate:
            return share_of(_by_document(found.windows, map(np.subtract, before, after)))

        split = {"weights": drop(original, weights), "runtime": drop(weights, engine)}
        if tokenizer := self._tokenizer_drop(found.windows, lines, engine):
            split = {"tokenizer": tokenizer} | split
        signs = [
            [measure_repetition(self._subject.text.decode(tokens)) for tokens in each.outputs]
            for each in (found.original, side)
        ]
        self._evidence.details["completions"] = self._about(found) | {
            "cases": sum(map(len, lines)),
            "exact": [float(np.concatenate(each).mean()) for each in (original, engine)],
            "split": {name: asdict(each) for name, each in split.items()},
            "generations": len(side.outputs),
            "degenerate": [sum(bool(sign.flags) for sign in each) for each in signs],
        }
        self._judge("completions", {"exact": drop(original, engine)})

    def _pass(self, corpus: str, windows: Iterable[Window], *, generates: bool) -> tuple[Pass, Side]:
        try:
            found, side = passes.shared_pass(self._subject, corpus, windows, generates=generates)
            if not all(np.isfinite(each.surprise).all() for each in side.scored):
                raise Finding("scores", "The quantized model's logits are not finite. The original's are.")
        except Finding as finding:
            finding.input = self._asked
            raise
        if not found.windows:
            raise NotRun("not enough evidence: no file has 32 tokens")
        self._evidence.cases, self._evidence.positions = len(found.windows), sum(each.scored for each in found.windows)
        return found, side

    def _code(self) -> Iterator[Window]:
        folder, cases = self._asked["code"] and Path(self._asked["code"]), 0
        for window in itertools.islice(self._cutter.code(folder, self._subject.options.seed), self._count):
            yield window
            if (cases := cases + len(self._lines(window))) >= MOST_CASES:
                return

    def _lines(self, window: Window) -> list[tuple[int, int]]:
        return loss.lines_of([*map(self._piece, window.targets)])

    def _first_lines(self, windows: Sequence[Window]) -> list[list[tuple[int, int]]]:
        lines = [*map(self._lines, windows)]
        return [
            each[: max(0, MOST_CASES - before)]
            for each, before in zip(lines, itertools.accumulate(map(len, lines), initial=0), strict=False)
        ]

    def _hits(self, window: Window, lines: Sequence[tuple[int, int]], best: Ints) -> Floats:
        return np.array(
            [self._completes(best[first : last + 1], window.targets[first : last + 1]) for first, last in lines], float
        )

    def _completes(self, best: Ints, actual: Tokens) -> bool:
        return loss.completes(best.tolist(), actual, (self._piece(int(best[-1])), self._piece(actual[-1])))

    def _tokenizer_drop(
        self, windows: Sequence[Window], lines: Sequence[Sequence[tuple[int, int]]], hits: Sequence[Floats]
    ) -> Estimate | None:
        """What the engine loses when its own tokenizer reads the prompt. A prompt that then overflows is a miss."""
        subject, standard = self._subject, self._cutter.standard
        if "tokenizer" not in subject.pairing.offers:
            return None
        drops = []
        try:
            for window, found, hit in zip(windows, lines, hits, strict=True):
                drops.append(drop := np.zeros(min(len(found), _RETOKENIZED)))
                for index, (first, last) in enumerate(found[:_RETOKENIZED]):
                    start, line = len(window.tokens) - window.scored + first, window.targets[first : last + 1]
                    prompt = standard.decode([window.tokens[len(self._cutter.opening) : start]])
                    own, expected = (
                        each.encode(prompt, framed=True)[0].tolist() for each in (subject.tokenizer, standard)
                    )
                    if own != expected:
                        fits = 0 < len(own) <= (subject.context or math.inf) - len(line)
                        best = passes.logits_of(subject, (*own, *line), len(line)).argmax(-1) if fits else None
                        drop[index] = hit[index] - (best is not None and self._completes(best, line))
        except NotRun as reason:
            self._evidence.note(f"The tokenizer's share was not measured: {reason}.")
            return None
        return mean_of(_by_document(windows, drops))

    def _worst(self, found: Pass, side: Side) -> list[dict[str, Any]]:
        peaks = [
            (float(each.kl.max()), index, int(each.kl.argmax()))
            for index, each in enumerate(side.scored)
            if each.kl is not None
        ]
        worst = []
        for kl, index, at in sorted(peaks, reverse=True)[:_WORST]:
            window = found.windows[index]
            [context] = self._cutter.standard.decode([window.tokens[: len(window.tokens) - window.scored + at][-24:]])
            picks = (self._piece(int(each.scored[index].best[at])) for each in (found.original, side))
            worst.append({"kl": kl, "context": context, **dict(zip(("original", "quantized"), picks, strict=True))})
        return worst

    def _about(self, found: Pass) -> dict[str, Any]:
        return {"original": self._original.name, "bytes": _size(self._subject.candidate), "windows": len(found.windows)}

    def _judge(self, section: str, figures: dict[str, Estimate]) -> None:
        details, budget = self._evidence.details[section], self._asked["budget"]
        # Without a budget, the question is whether there is any loss.
        bounds = {name: budget.get(name, float(name == "perplexity")) for name in figures}
        details["figures"] = stored = {
            name: asdict(each) | {"budget": budget.get(name)} for name, each in figures.items()
        }
        for name, each in figures.items():
            if each.exceeds(bounds[name]) is None:
                documents = each.documents_needed(bounds[name])
                stored[name]["windows_needed"] = documents and math.ceil(
                    documents * details["windows"] / each.documents
                )
        said = {name: f"{LABELS[name]} {figure(name, each)}" for name, each in stored.items()}
        if over := [name for name in figures if name in budget and figures[name].exceeds(budget[name])]:
            finding = Finding(
                "loss", f"The loss is over your budget: {'; '.join(f'{said[n]} against {budget[n]:g}' for n in over)}."
            )
            finding.hint = "That is a bug only if the checks of the runtime or of the weights find one."
            finding.input = self._asked
            raise finding
        undecided = [name for name in figures if name in budget and "windows_needed" in stored[name]]
        if few := [name for name, each in figures.items() if each.documents < MIN_DOCUMENTS] or undecided:
            needed = stored[few[0]]["windows_needed"]
            size = f"about {needed:,} windows" if needed else "more windows"
            self._evidence.incomplete = (
                f"not enough evidence on {LABELS[few[0]]} in {plural(details['windows'], 'window')}: it takes {size}"
            )
            return
        judged = "That is within your budget." if budget.keys() & figures.keys() else "No budget was set."
        self._evidence.agreed = f"On {details['windows']:,} windows: {'; '.join(said.values())}. {judged}"


def _by_document(windows: Sequence[Window], values: Iterable[Any]) -> list[Floats]:
    """A document is a file. Where there are too few files, as with one long text, each window stands for one."""
    by_file = len({window.document for window in windows}) >= MIN_DOCUMENTS
    documents = defaultdict(list)
    for index, (window, each) in enumerate(zip(windows, values, strict=True)):
        if len(each):
            documents[window.document if by_file else index].append(each)
    return [np.concatenate(parts).astype(np.float32) for parts in documents.values()]


def _size(candidate: object) -> int:
    if isinstance(candidate, GgufFile):
        return sum(int(tensor.n_bytes) for tensor in candidate.tensors.values())
    if isinstance(candidate, Ct2Folder):
        return candidate.file.stat().st_size
    assert isinstance(candidate, ModelFiles)
    return sum(path.stat().st_size for path in candidate.folder.glob("*.safetensors"))
