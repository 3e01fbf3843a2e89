"""Translate parallel text with the engine and with its reference, judge the scores, and measure both sides' text."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sacrebleu.metrics import CHRF

from inferdiff.checks import descriptions
from inferdiff.checks.case_space import Case, CaseSpace
from inferdiff.checks.subject import Judge
from inferdiff.core.errors import Finding, NotRun
from inferdiff.core.time_limit import NO_TIME_LEFT
from inferdiff.core.trace import Greedy, Tokens, Trace
from inferdiff.core.words import plural
from inferdiff.inputs.draws import tokens_fit
from inferdiff.inputs.parallel_text import read_parallel
from inferdiff.inputs.prompts import PromptEntry
from inferdiff.judge.exact import first_difference
from inferdiff.models.text import CheckpointText

_BATCH = 4
_SHOWN = 5


@dataclass
class Translations(CaseSpace):
    """The one fixed case is the whole parallel text. A finding stores its batch, as ``prompts`` and ``prefix``."""

    judge: Judge
    kernel: str | None
    is_survey = True

    def takes(self, case: Case) -> bool:
        return case.keys() == {"prompts", "prefix"}

    def fits(self, case: Case) -> bool:
        return tokens_fit(case["prompts"], self.judge.subject.inputs)

    def run(self, case: Case) -> Iterator[Finding]:
        judge = self.judge
        batches, targets = ([case], []) if case else _batches(judge)
        outputs: list[tuple[Trace, Tokens]] = []
        for batch in batches:
            if judge.evidence.is_enough() and judge.evidence.time_is_up():
                judge.evidence.note(f"{NO_TIME_LEFT} for more than {plural(judge.evidence.cases, 'sentence')}.")
                break
            for trace in _translate(judge, self.kernel, **batch):
                judge.evidence.cases += 1
                try:
                    judge.equal_up_to_rounding([trace])
                except Finding as finding:
                    finding.input = batch
                    yield finding
                if targets:
                    outputs.append((trace, _reference_output(judge, trace)))
        if targets:
            judge.evidence.details["translation"] = _figures(judge, outputs, targets[: len(outputs)])


def _batches(judge: Judge) -> tuple[list[Case], list[str]]:
    """The source sentences in batches, and the target of each sentence."""
    subject = judge.subject
    if not subject.options.parallel:
        raise NotRun("the stored finding holds no sentences")
    pairs = read_parallel(*subject.options.parallel)
    if len(chosen := pairs[: subject.effort.sentences]) < len(pairs):
        judge.evidence.note(
            f"Translated the first {len(chosen)} of {len(pairs):,} sentences; --profile nightly takes all."
        )
    template, inputs = subject.options.source_template, subject.inputs
    sentences = (PromptEntry.of(template.replace("{}", str(source.content)), source.where) for source, _ in chosen)
    with _languages(judge) as prefix:
        prompts = [inputs.encode(subject.text, sentence, inputs.context - inputs.new_tokens) for sentence in sentences]
    size = _BATCH if "batches" in subject.pairing.offers else 1
    batches = [{"prompts": prompts[start : start + size], "prefix": prefix} for start in range(0, len(prompts), size)]
    return batches, [target for _, target in chosen]


@contextlib.contextmanager
def _languages(judge: Judge) -> Iterator[list[int]]:
    """Models such as NLLB have a token for each language, with the name that Flores-200 gives its file."""
    text = judge.subject.text
    source, target = (path.name.partition(".")[0] for path in judge.subject.options.parallel)
    token = text.token_of(target) if "_" in target else None
    with contextlib.ExitStack() as stack:
        if "_" in source and isinstance(text, CheckpointText) and text.token_of(source) is not None:
            stack.callback(setattr, text.tokenizer, "src_lang", getattr(text.tokenizer, "src_lang", None))
            text.tokenizer.src_lang = source  # the other checks share this tokenizer
        yield [] if token is None else [token]


def _translate(judge: Judge, kernel: str | None, prompts: list[list[int]], prefix: list[int]) -> list[Trace]:
    engine, longest = judge.subject.engine, max(map(len, prompts))
    room = judge.subject.inputs.context - len(prefix) - (1 if engine.info.encoder_decoder else longest)
    settings = Greedy(min(2 * longest + 8, room), engine.info.end_tokens, tuple(prefix), attention=kernel)
    try:
        return engine.generate(prompts, settings)
    except Finding as crash:
        crash.input = {"prompts": prompts, "prefix": prefix}
        raise


def _reference_output(judge: Judge, trace: Trace) -> Tokens:
    """The reference's own greedy output. It is the engine's up to the first token that the reference would not pick."""
    best = judge.subject.reference.rescore(trace).truth.argmax(axis=-1).tolist() if trace.tokens else []
    parted = first_difference(trace.tokens, best)
    return judge.continued(trace, len(trace.tokens) if parted is None else parted)


def _figures(judge: Judge, outputs: Sequence[tuple[Trace, Tokens]], targets: list[str]) -> dict[str, Any]:
    text, metric = judge.subject.text, CHRF()

    def sentence(trace: Trace, tokens: Tokens) -> str:
        whole = text.decode([token for token in tokens if token not in trace.settings.end_tokens]).strip()
        return whole if judge.subject.engine.info.encoder_decoder else whole.partition("\n")[0]

    sides, said = [], []
    for name, side in (("engine", [(trace, trace.tokens) for trace, _ in outputs]), ("reference", outputs)):
        said.append([sentence(*each) for each in side])
        signs = [descriptions.repetition(text, *each) for each in side]
        sides.append(
            {
                "name": name,
                "chrf": round(metric.corpus_score(said[-1], [targets]).score, 2),
                "degenerate": sum(bool(each.flags) for each in signs),
                "repeated_ngrams": round(statistics.mean(each.repeated_ngrams for each in signs), 3),
            }
        )
    rows = zip(targets, *said, strict=True)
    differing = [
        {"target": target, "engine": ours, "reference": theirs} for target, ours, theirs in rows if ours != theirs
    ]
    return {
        "sentences": len(targets),
        "sides": sides,
        "differing": len(differing),
        "examples": differing[:_SHOWN],
        "signature": str(metric.get_signature()),
    }
