"""Translate parallel text with the engine and with its reference, judge the scores, and measure both sides' text."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inferdiff.checks import descriptions
from inferdiff.checks.case_space import Case, CaseSpace
from inferdiff.checks.comparison import Comparison
from inferdiff.checks.judge import Judge
from inferdiff.core.errors import Finding, NotRun, Postponed
from inferdiff.core.interfaces import Engine, is_streamed
from inferdiff.core.time_limit import NO_TIME_LEFT
from inferdiff.core.trace import Greedy, Tokens, Trace
from inferdiff.core.words import plural
from inferdiff.inputs.draws import tokens_fit
from inferdiff.inputs.parallel_text import read_parallel
from inferdiff.inputs.prompts import PromptEntry
from inferdiff.judge.exact import first_difference
from inferdiff.models.text import CheckpointText, Text

_BATCH = 4
_SHOWN = 5


@dataclass
class Translations(CaseSpace):
    """Sentences to translate. The one fixed case is empty, and stands for the whole parallel text.

    A finding stores its batch, as ``prompts`` and ``prefix``.
    """

    judge: Judge
    kernel: str | None
    is_survey = True

    def takes(self, case: Case) -> bool:
        return case.keys() == {"prompts", "prefix"}

    def fits(self, case: Case) -> bool:
        return tokens_fit(case["prompts"], self.judge.subject.inputs)

    def run(self, case: Case) -> Iterator[Finding]:
        judge = self.judge
        batches = [case]
        targets: list[str] = []
        if not case:
            batches, targets = _batches(judge)
        outputs: list[tuple[Trace, Tokens]] = []
        has_all_outputs = True
        for batch in batches:
            if judge.evidence.is_enough() and judge.evidence.time_is_up():
                judge.evidence.note(f"{NO_TIME_LEFT} for more than {plural(judge.evidence.cases, 'sentence')}.")
                break
            for trace in _translate(judge.subject.engine, judge.subject.inputs.context, self.kernel, **batch):
                judge.evidence.cases += 1
                try:
                    judge.equal_up_to_rounding([trace])
                except Finding as finding:
                    finding.input = batch
                    yield finding
                if targets and (expected := _reference_output(judge, trace)) is not None:
                    outputs.append((trace, expected))
                elif targets:
                    has_all_outputs = False
        if not has_all_outputs:
            judge.evidence.note("There is no chrF, since a streamed reference translates no sentence of its own.")
        elif targets:
            judge.evidence.details["translation"] = _figures(judge, outputs, targets[: len(outputs)])


def _batches(judge: Judge) -> tuple[list[Case], list[str]]:
    """The source sentences in batches, and the target of each sentence."""
    subject = judge.subject
    if not subject.options.parallel:
        raise NotRun("the stored finding holds no sentences")
    pairs = read_parallel(*subject.options.parallel)
    chosen = pairs[: subject.effort.sentences]
    if len(chosen) < len(pairs):
        judge.evidence.note(
            f"Translated the first {len(chosen)} of {len(pairs):,} sentences; --profile nightly takes all."
        )
    template = subject.options.source_template
    inputs = subject.inputs
    sentences = (PromptEntry.of(template.replace("{}", str(source.content)), source.where) for source, _ in chosen)
    with _languages(subject.text, subject.options.parallel) as prefix:
        prompts = [inputs.encode(subject.text, sentence, inputs.context - inputs.new_tokens) for sentence in sentences]
    size = _BATCH if "batches" in subject.pairing.offers else 1
    batches = [{"prompts": prompts[start : start + size], "prefix": prefix} for start in range(0, len(prompts), size)]
    return batches, [target for _, target in chosen]


@contextlib.contextmanager
def _languages(text: Text, files: Sequence[Path]) -> Iterator[list[int]]:
    """Have the tokenizer mark the source's language meanwhile, and yield the tokens that start each translation.

    Models such as NLLB have a token for each language, with the name that Flores-200 gives its file.
    """
    source, target = (path.name.partition(".")[0] for path in files)
    token = text.token_of(target) if "_" in target else None
    with contextlib.ExitStack() as stack:
        if "_" in source and isinstance(text, CheckpointText) and text.token_of(source) is not None:
            stack.callback(setattr, text.tokenizer, "src_lang", getattr(text.tokenizer, "src_lang", None))
            text.tokenizer.src_lang = source  # the other checks share this tokenizer
        yield [] if token is None else [token]


def _translate(
    engine: Engine, context: int, kernel: str | None, prompts: list[list[int]], prefix: list[int]
) -> list[Trace]:
    longest = max(map(len, prompts))
    room = context - len(prefix) - (1 if engine.info.encoder_decoder else longest)
    settings = Greedy(min(2 * longest + 8, room), engine.info.end_tokens, tuple(prefix), attention=kernel)
    try:
        return engine.generate(prompts, settings)
    except Finding as crash:
        crash.input = {"prompts": prompts, "prefix": prefix}
        raise


def _reference_output(judge: Comparison, trace: Trace) -> Tokens | None:
    """The reference's own greedy output. It is the engine's up to the first token that the reference would not pick.

    A streamed reference has none once the two part, or while its pass has not run.
    """
    try:
        best = judge.sides.reference.rescore(trace).truth.argmax(axis=-1).tolist() if trace.tokens else []
    except Postponed:
        return None
    parted = first_difference(trace.tokens, best)
    if is_streamed(judge.sides.reference):
        return trace.tokens if parted is None else None
    return judge.continued(trace, len(trace.tokens) if parted is None else parted)


def _figures(judge: Comparison, outputs: Sequence[tuple[Trace, Tokens]], targets: list[str]) -> dict[str, Any]:
    """chrF and repetition for both sides. ``outputs`` has the engine's trace and the reference's tokens of each."""
    from sacrebleu.metrics import CHRF  # late: an installation for servers lacks it

    text = judge.sides.text
    metric = CHRF()

    def sentence(trace: Trace, tokens: Tokens) -> str:
        whole = text.decode([token for token in tokens if token not in trace.settings.end_tokens]).strip()
        return whole if judge.sides.inputs.info.encoder_decoder else whole.partition("\n")[0]

    outputs_by_side = {"engine": [(trace, trace.tokens) for trace, _ in outputs], "reference": outputs}
    sentences = {}
    sides = []
    for name, own_outputs in outputs_by_side.items():
        sentences[name] = [sentence(trace, tokens) for trace, tokens in own_outputs]
        repetitions = [descriptions.repetition(text, trace, tokens) for trace, tokens in own_outputs]
        sides.append(
            {
                "name": name,
                "chrf": round(metric.corpus_score(sentences[name], [targets]).score, 2),
                "degenerate": sum(bool(repetition.flags) for repetition in repetitions),
                "repeated_ngrams": round(statistics.mean(repetition.repeated_ngrams for repetition in repetitions), 3),
            }
        )
    differing = [
        {"target": target, "engine": actual, "reference": expected}
        for target, actual, expected in zip(targets, sentences["engine"], sentences["reference"], strict=True)
        if actual != expected
    ]
    return {
        "sentences": len(targets),
        "sides": sides,
        "differing": len(differing),
        "examples": differing[:_SHOWN],
        "signature": str(metric.get_signature()),
    }
